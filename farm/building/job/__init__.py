"""One job's steps in order, from reading its model to putting its bundle in place."""

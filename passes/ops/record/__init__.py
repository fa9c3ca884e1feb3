"""What a record is made of: the `Op` itself, its traits, and the terms in which its rules are written."""

"""Graph in, graph or facts out. Nothing here needs Ray or IREE."""

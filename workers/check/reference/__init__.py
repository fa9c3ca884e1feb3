"""onnxruntime's answers, and the changes to a copy of the graph that make them right and affordable."""

"""From a model's outline to a valid graph, whose weights stay with their owner."""

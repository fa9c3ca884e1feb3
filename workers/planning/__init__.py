"""From a model's graph to the plan of one variant: clusters, their code, and what falls back."""

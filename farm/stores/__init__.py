"""Files behind fsspec URLs: a shared cache, models, samples and a build's output."""

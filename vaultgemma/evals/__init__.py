"""Whether a model is useful, and whether it leaks."""

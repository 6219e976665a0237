"""Train Gemma-style language models with differential privacy."""

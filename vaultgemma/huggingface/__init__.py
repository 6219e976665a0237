"""Hugging Face folders and the hub, in both directions. docs/huggingface.md describes them."""

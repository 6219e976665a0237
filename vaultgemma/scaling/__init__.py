"""Scaling laws under differential privacy: sweep on public text, fit a law, and plan a run for a budget."""

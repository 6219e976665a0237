"""Scaling laws under differential privacy: sweep on public text, fit a law, and plan a run for a budget.

Read law.py first. sweep.py makes the runs, and fitting.py turns their losses into a law. search.py finds the best run
that a budget allows, and planning.py writes its config. A "ratio" is the noise multiplier over the batch size.
"""

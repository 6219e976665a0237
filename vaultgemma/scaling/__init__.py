"""Scaling laws under differential privacy: sweep on public text, fit a law, and plan a run for a budget.

Read law.py first. sweep.py makes the runs of trials.py, at the learning rates that rates.py asks for, and fitting.py
turns their losses into a law. recipes.py carries it over to other ways of training. search.py finds the best run that a
budget allows, and planning.py writes its config. A "ratio" is the noise multiplier over the batch size.
"""

"""Rounds of training across data silos, each of which keeps its own guarantee."""

"""Whole jobs, which only call the layers below. Read check.py first."""

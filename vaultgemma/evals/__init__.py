"""Whether a model is useful, and whether it leaks. Read loss.py first.

loss.py scores a prepared folder. benchmarks.py scores tasks through harness.py and likelihood.py. memorization.py looks
for training text in what a model writes, and audit.py puts a lower bound on a run's ε.
"""

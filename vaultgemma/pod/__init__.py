"""The training step compiled for TPUs that are not attached. Read compilation.py first.

topology.py gives the compiler its devices, and collectives.py reads what they send each other from the program.
"""

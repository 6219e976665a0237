"""Training across silos that cannot pool their text. Each silo is a run of its own, with its own guarantee.

Read server.py first, then silo.py. In each round (rounds.py) the server sends its weights, the silos train from them
(trainer.py), and the server averages their updates (fednova.py) and steps (server_optimizer.py). local.py runs all of
it in one process, and transport/ carries it between machines.

secure_sum.py hides single updates from the server, and shared_sum.py lets the silos share their noise.
"""

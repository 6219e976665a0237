"""Train Gemma-style language models with differential privacy.

Text becomes sequences in `data.prepare`, and sequences become a model in `train.loop`. `privacy` holds what ε rests on.
"""

__version__ = "0.1.0"

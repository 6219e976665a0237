"""Text that no filter minds, and that shares no phrase with that of another seed."""

import random
import string


def prose(words, seed=0):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 8))) for _ in range(words))

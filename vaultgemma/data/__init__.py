"""From files of text to sampled batches of tokens."""

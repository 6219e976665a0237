"""The parts of an audit: its settings, its canaries, its folder and its statistics."""

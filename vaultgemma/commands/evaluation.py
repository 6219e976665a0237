"""The commands that score a model."""

COMMANDS = ()

"""The commands that write a model for other libraries."""

COMMANDS = ()

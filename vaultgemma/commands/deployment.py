"""The commands that train across silos on many machines."""

COMMANDS = ()

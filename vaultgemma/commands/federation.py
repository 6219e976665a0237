"""The commands that train across silos on one machine."""

COMMANDS = ()

"""The commands that test the guarantee."""

COMMANDS = ()

"""`python -m vaultgemma`."""

from vaultgemma.cli import main

main()

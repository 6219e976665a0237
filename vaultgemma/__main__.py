"""`python -m vaultgemma`."""

from vaultgemma.cli.main import main

main()

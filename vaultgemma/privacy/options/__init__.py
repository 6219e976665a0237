"""Options of the mechanism. A plain run uses none, and each file carries its own argument."""

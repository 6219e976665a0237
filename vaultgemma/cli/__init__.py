"""Each command: parse, call, print. Imports are late, so that `--help` needs no JAX."""

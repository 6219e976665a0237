"""The command line. Read `main` first: it lists the groups of commands, each of which is one file.

A command parses its flags, calls the library and prints the answer. Imports are late, so that `--help` needs no JAX.
"""

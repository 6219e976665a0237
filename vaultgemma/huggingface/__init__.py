"""Hugging Face folders and the hub, in both directions. Read `importing` and `exporting` first.

They call one module for each part of a folder: `configuration`, `weights`, `tokenizing`, and for the privacy report
`guarantee` and `card`. `packaging` is what an export keeps of its base, and `rounding` narrows the weights. `adapter`
is PEFT's format, and `bases` finds an adapter's base. `source` finds the files. What differs between model families is
in `model/families.py`.
"""

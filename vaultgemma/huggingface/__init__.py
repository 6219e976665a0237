"""Hugging Face folders and the hub, in both directions. Read `importing` and `exporting` first.

They call one module for each part of a folder: `configuration`, `weights`, `tokenizing`, and for the privacy report
`guarantee` and `card`. `source` finds the files. What differs between model families is in `model/families.py`.
"""

"""Bytes at rest, on a disk or in a bucket.

Read `files` first: its writes are whole and durable, or absent. `text` opens the files that users bring.
"""

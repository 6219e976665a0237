"""From text to batches. Read `prepare` first, which writes a folder, and then `sequences` and `loader`, which read it.

`prepare` reads through sources/, cleans through filters/, and does its work in stages/.
"""

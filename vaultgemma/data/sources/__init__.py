"""Records from files, data sets and Python values. No message quotes a text or an id.

Read `reading` first. `inputs` finds the sources, one file for each format turns a source into `record.Cells`, and
`reading` checks those in the same way for all. A new format is a file with a `read`, a suffix in `inputs` and a line in
`reading._read`.
"""

"""The stages of `prepare`, in order: read, clean, deduplicate, group and write.

Read `workers` first. Each stage is a set of tasks that it runs, which pass their arrays on through a work folder.
"""

"""Training. Read `loop` first, then `step`, which it calls for each draw, and `releases`, through which results leave.

`start` opens a run and refuses what does not fit. The other files serve those four.
"""

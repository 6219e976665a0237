"""Training. Read `loop` first, then `step`, which it calls for each draw, and `releases`, through which results leave.

`preflight` refuses what does not fit, `plans` settles what a new run commits to, and `start` opens it. The other files
serve those.
"""

"""Ordering, running and reducing a backward.

`run.py` has a training backward from top to bottom. `planning.py` finds what the ranks must agree on beforehand, and
`gradients.py` reduces each unit. A backward that other code starts reaches `run.py` through `router.py`.
"""

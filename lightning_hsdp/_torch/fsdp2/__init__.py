"""FSDP2's private state.

`fully_shard` makes a state and a parameter group for each unit, and an object for each parameter. We give each of them
a subclass, whose overrides are all the places where the engine differs from FSDP2: `state.py`, `group.py` and
`parameter.py`. The rest of the package reaches them through `unit.py`.
"""

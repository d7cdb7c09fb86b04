"""Runs the user's own optimizer, unchanged, on sharded parameters.

The objects
-----------
Each optimizer gets an `OptimizerRunner` (`runner.py`). The runner chooses an `OptimizerLayout` (`layout.py`), which decides
what tensors the optimizer sees and where its state lives. All ranks take the safest layout that any of them needs.

| Layout | File | The optimizer sees | It is chosen for |
|---|---|---|---|
| "shards" | `shards.py` | ``DTensor``s, or their local shards | The elementwise classes in `known.py` |
| "owners" | `owners.py` | Full tensors, each on one rank | The other classes in `known.py` |
| "on demand" | `on_demand.py` | Sharded tensors that look plain (`facade.py`) | Any other class |
| "whole" | `whole.py` | Full tensors on every rank | LBFGS, and code that takes pointers |

A wrapper such as Lookahead gets `WrapperLayout`, and each optimizer inside it gets a runner of its own. `owners_state.py`,
`owners_exchange.py` and `costs.py` serve "owners". `seeds.py` gives the ranks the same random numbers, and `state.py` walks
an optimizer's parameters and nested state.

A step
------
`OptimizerRunner.run` makes these calls on the layout:

1. `stepping` opens around all that follows.
2. The optimizer's own ``step`` runs, and calls the closure. The runner has patched it to go through the layout's `step`,
   unless it is a plain optimizer on shards.
3. `evaluate` runs the closure, in which the parameters are as they are between steps.
4. `updating` opens when the closure returns. It closes before the next closure, or before the user's hooks.
5. `returned` converts the step's result.

An update reads and writes shards, so the rule for `write_back` in `engine/proxy/__init__.py` holds here. The host message
that precedes each update keeps it. Only `facade.py` calls `write_back` itself, since an optimizer on demand may edit a
view and then use the tensor, with no message in between.
"""

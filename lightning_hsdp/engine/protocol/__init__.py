"""The lock-step protocol: the messages by which ranks keep their collectives in one order, whatever user code does.

They travel between the hosts over gloo, so no device waits for one. Nothing here needs a model or a device, and the
tests run it on a transport in memory.

The rule
--------
An all-gather takes every rank of a replica, and user code may need one on some ranks only. So **after user code may have
run, a rank calls `serve_until_all_arrive` before it blocks in anything else.** Until then a peer may still be waiting
for it to join an all-gather. From then until user code runs again, the replica's ranks are in lock step, and may use any
collective. The rule is kept in these places:

- Each hook of the strategy that runs a collective begins with that call, or with a barrier, which makes it.
  `before_backward` is the one barrier that leaves it to its caller.
- A collective on the default group or on a group of the user's is intercepted, in `user_collectives.py`. That includes our
  own on the default group, such as the broadcast of buffers.
- The engine makes the call where its own collectives follow user code without a barrier: around a backward, before
  clipping, the optimizer's step and a DiLoCo round, and before the ranks ask each other about buffers.

Inside a backward the order of all-gathers has been agreed on, and nobody serves, unless a rank has announced a hook or
the like that may need one. Then all ranks keep the rule before each unit's collectives.

The messages
------------
"Averaging" stands for the ranks that average a step's gradients: all ranks, or under DiLoCo those of the replica.

| Message | Among | When | Why |
|---|---|---|---|
| `gathers.py` | | | |
| `request_unshard` | Replica | Before a unit's all-gather, unless it is planned or in a backward | The others join it. |
| `request_read` | Replica | Before user code reads a sharded tensor | The others send their shards. |
| `request_write` | Replica | Before user code changes one | All make the same change, and nobody reads half of it. |
| `request_batch_collective` | Replica | Before a collective of the ranks that share a batch | Nobody waits in it for a rank that needs a gather. |
| `serve_until_all_arrive` | Replica | See the rule | No rank needs another all-gather. |
| `values_differ` | Replica | After a write with plain operands | Each rank keeps only its rows of what it wrote. |
| `barriers.py` | | | |
| `wait_for_all` | All | Before a step, an evaluation, a save, a load and a strategy's collective | Ranks at different points raise. Signals, failed saves and edits are passed on. |
| `before_training_call` | All for a step's first micro-batch, else replica | Before a training forward | Replicas do not wait for each other while they accumulate. |
| `before_backward` | All if it averages, is the run's first or follows edits in a forward, else replica. Under DiLoCo, replica. | Before a backward | A digest shows whether the ranks' graphs are alike. |
| `before_save` | All | Before a save | In a training batch, ranks that have gone past the save are named. |
| `before_collective_of_all` | Replica, and all in an accumulation window | Before a collective on the default group | A replica with fewer batches would never join it. |
| `backward.py` | | | |
| `agree_on_backward` | Those of `before_backward` | If the digests differ | Units that the ranks use differently stay unsharded. |
| `ranks_that_skipped` | The same | If units differ and that is not expected | The error names the ranks. |
| `heartbeat.py` | | | |
| `exchange` | Each replica's first rank, on a thread | Once a second, under `DiLoCo(delay=...)` | Replicas that share no barrier hear of signals and of each other's position. |
| `agreements.py`, only in lock step | | | |
| `used_parameters` | Averaging | After a backward whose graph cannot tell | A gradient that no rank has is dropped. |
| `changed_buffers`, `same_buffer_shapes` | Averaging | Before buffers are broadcast | Only those that have changed travel. |
| `same_forward_edit` | Averaging | After a forward has edited a weight | Equal edits need no merge. |
| `edited_on_any_rank` | All | After a barrier has reported an edit | Replicas compare those weights, and take the first's. |
| `differently_edited` | Replica, then all | Before a run | Different edits between runs are refused. |
| `same_inputs`, `first_random_state`, `different_actions` | Same batch | Before a batch, and in a backward | Those ranks compute one loss. |
| `optimizer_layout`, `optimizer_seed` | All, or averaging | When an optimizer gets its layout | All take the safest that any needs. |
| `numbers_on_any_rank`, `from_all_owners` | Replica | In an optimizer's step or save | Views and state that one rank has reach all. |
| `numbers_on_every_rank` | Replica | When a model is unsharded | Copies that all ranks keep are unsharded with it. |
| `on_any_rank`, `on_every_rank` | All | Reusing shards, ending DiLoCo, a Trainer's decisions | All take the same branch. |
| `same_late_parameters` | All | When DiLoCo ends | Parameters that were added in the run are averaged too. |
| `worst_host_memory` | All | When a run ends | All unshard the model, or none. |
| `same_checksums` | All | For `Monitor(check_every=...)` | Replicas that have drifted apart are found. |
| `reports` | Any | For `Monitor`'s timings, and before an error | A log or a message says what each rank has. |

Set-up, saving and loading begin in lock step, and are then straight-line code that every rank runs. They use the
general collectives of `HostGroup`, such as `together` and `first`, and have no messages of their own.
"""

"""Makes a sharded parameter act as the full tensor, so that code written for DDP gives the same results.

Under FSDP2 a parameter is two objects: a ``DTensor`` between forwards, and an all-gathered ``nn.Parameter`` (here the
*gathered copy*) inside them. A reduction of the first may give one rank's share, and an edit of the second is lost at the
next reshard. This folder hides both from user code.

The objects
-----------
User code sees three tensor classes:

- `ShardedTensor` (`sharded.py`) is the ``DTensor`` subclass of parameters, gradients and optimizer state. `operators.py`
  runs each operator on the local shards if it is elementwise, and on all-gathered tensors otherwise.
- `GatheredParameter` (`gathered.py`) is the gathered copy outside its own module's forward. Inside that forward and in
  backward, the copy is a plain ``nn.Parameter`` and costs nothing.
- `FullTensor` (`full_tensor.py`) is an ordinary tensor that has been computed from sharded ones.

The bookkeeping lies behind them:

- `ShardRecord` (`records.py`) belongs to one sharded tensor and its aliases, and `record_of` finds it. It has the local
  shard, and the number by which one rank asks its peers for an all-gather.
- `ParameterRecord` (`parameters.py`) is a parameter's record. It keeps the shard and the gathered copy consistent.
- `WritableFullCopy` (`writable_copy.py`) is the all-gathered memory behind a view such as ``p[:2]``.
- `ModelParameters` and `ParameterSwapper` serve one model, and `ShardTracker` serves all models of a replica.

A parameter's life in a step
----------------------------
1. Between steps, the module's parameter is a `ShardedTensor`. A read is an all-gather, which the peers join by the protocol
   in `engine/protocol/`.
2. After its unit's all-gather, `ModelParameters.after_all_gather` swaps the gathered copy's contents into the same Python
   object (`swapping.py`).
3. The forward runs. An edit of the copy shows in its version counter, and `ModelParameters.merge_edits` puts it into the
   shards. `untraced.py` finds the edits that no counter shows.
4. `ModelParameters.before_reshard` leaves the copy's memory to any views that user code has kept, and swaps the shard in.
5. Backward repeats 2 and 4. Each new gradient becomes a `ShardedTensor` with a record of its own.
6. The optimizer updates the shard (`optim/`), and `ShardRecord.refresh_full_copies` updates the views.

The rule for `write_back`
-------------------------
An edit through a view goes into a `WritableFullCopy`, and we get no call when it happens. So **call
`ShardTracker.write_back` wherever user code may have run since the last call, before you read or write a local shard, use a
gathered copy, or send a host message.** It costs one test while there are no views. The callers are of three kinds:

- `GatherCoordinator` calls it before every request, which covers all code that makes a request first.
- The schedule calls it at the boundaries of a module's call and of a step, since a gathered copy is read with no message.
- A method here that may reach a shard with no message calls it itself. So do an in-place operator on a `FullTensor`, which
  keeps edits in their order, and `optim/facade.py`. For a single tensor, use `ShardRecord.flush_edits`, which also writes
  back the edits of a gathered copy.

Any other write to a shard has this order: `before_write`, `request_write`, `before_use`, the write, `after_write`.

Before you change anything
--------------------------
- We learn whether user code has a view from use counts of storages and from Python's reference counts. A new variable or
  attribute that keeps a tensor or a view alive can change the answer.
- The compiler traces functions that are marked `compiled_only_inline` as a part of the user's graph.
- `tests/habits/` compares all of this with one plain process.
"""

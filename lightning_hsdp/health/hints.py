"""Adding the cause and the cure to errors that torch words in its own terms."""

from torch.distributed.tensor import DTensor

from lightning_hsdp.mesh.placement import awaits_sum

_HINTS = {
    ("Sharding propagation failed", "sharding strategy registered"): (
        "With HSDPStrategy, parameters and gradients are DTensors outside `forward`, and torch cannot run this operation on one."
        " If it comes from the optimizer, use an elementwise one such as AdamW or SGD."
    ),
    ("DTensor", "data is not allocated"): (
        "With HSDPStrategy, a unit's weights are whole only while that unit's `forward` runs. Elsewhere they are shards, as are their gradients."
        " To read them, use `with trainer.strategy.unsharded():`. To use them in a loss, choose an `auto_wrap_policy` that leaves them in the root, or None."
        " For the gradient norm, use `trainer.strategy.grad_norm`."
    ),
    ("setStorage", "storage of size 0"): (
        "With HSDPStrategy, a unit's weights are freed after its forward and its backward, and something still uses them."
        " Choose an `auto_wrap_policy` that leaves those modules in the root, or None."
    ),
    ("FSDP does not support deepcopy",): (
        "A sharded model cannot be copied. Copy it before the Trainer runs, or for weight averaging use `lightning_hsdp.callbacks.EMA`."
    ),
}


def add_hint(error: BaseException) -> None:
    for signs, hint in _HINTS.items():
        if len(error.args) == 1 and isinstance(text := error.args[0], str) and any(sign in text for sign in signs):
            error.args = (f"{text}\n{hint}",)
            return


def refuse_partial_item(tensor: DTensor) -> None:
    """Finishing the sum instead would hang a ``print`` on rank 0."""
    if awaits_sum(tensor):
        raise RuntimeError(
            "`item()` on a sum or norm of a sharded tensor would give only this rank's share."
            " Call `.full_tensor().item()` on every rank. For the gradient norm, use `trainer.strategy.grad_norm`."
        )

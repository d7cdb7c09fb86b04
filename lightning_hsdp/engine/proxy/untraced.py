"""Finds edits in a forward that torch's version counters miss, and that would be lost with the gathered copy.

After each training forward, the device compares this rank's rows of the copies with the shards. The host reads the
results once they are there, so it never waits for them.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_hsdp._torch.tensors import storage_address, without_autocast
from lightning_hsdp.engine.proxy.parameters import ParameterRecord
from lightning_hsdp.support.device_checks import DeviceChecks
from lightning_hsdp.support.messages import listed


def differ_from_shards(parameters: Sequence[ParameterRecord]) -> Tensor:
    """One flag on the device, for whether any copy differs from its shard. All must have the same pair of dtypes."""
    copies = [parameter.gathered_rows for parameter in parameters]
    shards = [parameter.shard_rows for parameter in parameters]
    if shards[0].device != copies[0].device:
        shards = [shard.to(copies[0].device, non_blocking=True) for shard in shards]
    with without_autocast():
        rows = torch.cat(copies)
        return rows.view(torch.uint8).ne(torch.cat(shards).to(rows.dtype).view(torch.uint8)).any()


def _by_dtype(parameters: Sequence[ParameterRecord]) -> Iterable[list[ParameterRecord]]:
    alike: dict[tuple[torch.dtype, torch.dtype], list[ParameterRecord]] = {}
    for parameter in parameters:
        alike.setdefault((parameter.gathered_rows.dtype, parameter.shard_rows.dtype), []).append(parameter)
    return alike.values()


class UntracedEdits:
    """Compares one model's gathered copies with their shards, and raises once a difference is known."""

    def __init__(self, device: torch.device) -> None:
        self._verdicts = DeviceChecks(device, RuntimeError)
        # For each forward of a unit in this step: the parameters that were compared, and whether any differs.
        self._compared: list[tuple[Sequence[ParameterRecord], Tensor]] = []

    @staticmethod
    def mark_detectable_edits(parameters: Sequence[ParameterRecord]) -> None:
        """Called after any forward. Two kinds of edit leave a trace on the storage, and so can be written back."""
        for parameter in parameters:
            rows = parameter.gathered_rows
            assert parameter.gathered is not None
            if storage_address(parameter.gathered) != storage_address(rows):
                parameter.fsdp_param.return_to_own_memory()  # Compiled code has assigned to `.data`.
                parameter.mark_edited()
            elif not rows.untyped_storage().resizable() and differ_from_shards([parameter]):  # Numpy has seen it.
                parameter.mark_edited()

    def after_forward(self, unedited: Sequence[ParameterRecord]) -> None:
        self._compared += [(alike, differ_from_shards(alike)) for alike in _by_dtype(unedited)]

    def after_step(self) -> None:
        compared = self._compared
        self._compared = []
        if compared:
            groups, flags = zip(*compared, strict=True)
            self._verdicts.add(torch.stack(flags), lambda found: _message(groups[found.index(True)]), at_once=False)

    def finish(self) -> None:
        self._verdicts.read(wait=True)

    def reset(self) -> None:
        self._compared.clear()
        self._verdicts.clear()


def _message(suspects: Sequence[ParameterRecord]) -> str:
    labels = listed([each.label for each in suspects])
    return (
        f"A weight was changed during a forward in a way that torch does not count, as by `to_local()`, `F.batch_norm` or a kernel of your own, so the change is lost. It is among these: {labels}."
        " Change the parameter or its `.data` with torch's operations, make it a buffer, or name it in `ignored_states`."
    )

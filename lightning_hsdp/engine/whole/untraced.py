"""Finding edits in a forward that torch does not count, and that would be lost with the gathered copy.

A copy whose memory nothing has asked to write to needs no look. Any other is compared with its shard on the device,
and the host reads the answer once it is there.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_hsdp._torch.tensors import is_unwritten, mark_unwritten, without_overrides
from lightning_hsdp.engine.verdicts import Verdicts
from lightning_hsdp.engine.whole.parameters import Parameter
from lightning_hsdp.mesh.flat import as_bytes
from lightning_hsdp.mesh.placement import box_in_slice
from lightning_hsdp.support.messages import listed


class UntracedEdits:
    """For one model."""

    def __init__(self, device: torch.device) -> None:
        self._verdicts = Verdicts(device, RuntimeError)

    @staticmethod
    def before_forward(parameters: Sequence[Parameter]) -> None:
        with without_overrides(), torch.no_grad():
            for parameter in parameters:
                mark_unwritten(parameter.gathered)  # type: ignore[arg-type]

    def after_forward(self, parameters: Sequence[Parameter]) -> None:
        with without_overrides():
            touched = [each for each in parameters if each.part_is_lent or not is_unwritten(each.gathered)]
            remove_marks(parameters)
        for parameter in touched:
            is_numpys = parameter.has_values and not parameter.gathered_values().untyped_storage().resizable()
            if is_numpys and differ_from_shards([parameter]):
                parameter.mark_edited()
        if suspects := [each for each in touched if each.has_values and not each.is_edited]:
            self._verdicts.add(differ_from_shards(suspects), lambda _: _message(suspects), at_once=False)

    def finish(self) -> None:
        self._verdicts.read(wait=True)


def remove_marks(parameters: Sequence[Parameter]) -> None:
    """Without overrides. It must come before their memory is freed."""
    for parameter in parameters:
        parameter.gathered.data_ptr()  # type: ignore[union-attr]


def differ_from_shards(parameters: Sequence[Parameter]) -> Tensor:
    """One flag, on the device, for this rank's rows of their gathered copies."""
    copies, parts = [], []
    for parameter in parameters:
        own = parameter.gathered_values()[box_in_slice(parameter.shard)]
        copies.append(as_bytes(own))
        parts.append(as_bytes(parameter.part.detach().to(own.device, own.dtype, non_blocking=True)))
    return torch.cat(copies).ne(torch.cat(parts)).any().view(1)


def _message(suspects: Sequence[Parameter]) -> str:
    labels = listed([each.label for each in suspects], 4)
    return (
        f"{labels if len(suspects) == 1 else f'One of {labels}'} was changed during a forward in a way that torch does not count, as by `to_local()`, `F.batch_norm` or a kernel of your own, so the change is lost."
        " Change the parameter or its `.data` with torch's operations, make it a buffer, or name it in `ignored_states`."
    )

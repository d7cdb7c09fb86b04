"""Optimizer state that is not made of ``DTensor``s, although its parameter is sharded.

A checkpoint takes a plain value from rank 0, which is right only if all ranks hold the same. So the ranks of a shard
group compare such entries. One that has the shape of the shard everywhere is saved as the whole tensor, and resumes
on any mesh. Any other that differs is saved for each shard, and resumes with the same ``shard_size``.

A quantized shard, such as torchao's, is saved in both ways: as it is, and with its values as a part of the whole tensor.
"""

import io
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.checkpoint.format.layout import SECTION
from lightning_hsdp.checkpoint.format.snapshot import pack
from lightning_hsdp.checkpoint.storage import integrity
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.mesh.flat import as_bytes, is_packed, unpacked
from lightning_hsdp.mesh.placement import chunk, one_row_a_peer, with_part
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.support.messages import listed, rank_zero_warn

# The optimizer's number, a parameter's name or None for the optimizer as a whole, and the key.
Address = tuple[int, str | None, Any]
_PART = "shaped like the shard"
UNQUANTIZED = "The optimizer's quantized state was saved with another `shard_size` or layout. It keeps its values, but goes on unquantized, which takes more memory."


def _holders(optimizers: list[dict[str, Any]], names: list[list[str]]) -> Iterator[tuple[int, str | None, dict]]:
    for number, (optimizer, own_names) in enumerate(zip(optimizers, names, strict=False)):
        yield number, None, optimizer
        for key, state in optimizer.get("state", {}).items():
            if isinstance(state, dict):
                yield number, own_names[key] if isinstance(key, int) and key < len(own_names) else key, state


def _editable(optimizer: dict[str, Any]) -> dict[str, Any]:
    """A ``state_dict`` holds the optimizer's live dicts."""
    states = {key: dict(each) if isinstance(each, dict) else each for key, each in optimizer.get("state", {}).items()}
    return {**optimizer, "state": states} if states else dict(optimizer)


def _fingerprint(value: Any, param: Tensor | None) -> str | int:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return _PART if is_dense and param is not None and value.shape == local(param).shape else checksum(value)


def checksum(value: Any) -> int:
    total = 0
    for leaf in tree_leaves(value):
        is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided
        is_simple = isinstance(leaf, int | float | str | None)
        data = (
            repr(leaf).encode()
            if is_simple
            else as_bytes(unpacked(leaf.cpu()) if is_dense else pack(leaf)).numpy().data
        )
        total = zlib.crc32(data, total)
    return total


def set_apart(checkpoint: dict[str, Any], params: dict[str, Tensor], left_out: set[str], topology: Topology) -> None:
    """On every rank, with a checkpoint that may be changed. ``left_out`` names parameters that are updated whole."""
    section, optimizers = checkpoint[SECTION], list(map(_editable, checkpoint.get("optimizer_states", ())))
    found: dict[Address, dict[str, Any]] = {}
    mine: dict[Address, str | int] = {}
    packed: dict[Address, Tensor] = {}
    for number, name, holder in _holders(optimizers, section["optimizer_params"]):
        param = params.get(name) if name else None
        for key, value in holder.items() if name not in left_out else ():
            if isinstance(value, DTensor) and is_packed(local(value)):
                packed[number, name, key] = local(value).cpu()
                holder[key] = with_part(value, unpacked(packed[number, name, key]))
            is_common = isinstance(value, DTensor) or key == ("state" if name is None else "step")
            if is_common or any(isinstance(leaf, DTensor) for leaf in tree_leaves(value)):
                continue
            # The moments of a parameter that is whole here become shards in a run that shards it.
            if (fingerprint := _fingerprint(value, param)) != _PART or isinstance(param, DTensor):
                found[number, name, key], mine[number, name, key] = holder, fingerprint
    everyones, has_packed = zip(*topology.replica.host.gather((mine, bool(packed))), strict=True)
    addresses = list(dict.fromkeys(address for each in everyones for address in each))
    if not (addresses or any(has_packed)):
        return
    differing = {address for address in addresses if len({each.get(address) for each in everyones}) > 1}
    # The groups name the parameters, so rank 0's stay in their place as well.
    own = {a: h[a[2]] if a[2] == "param_groups" else h.pop(a[2]) for a, h in found.items() if a in differing}
    for (_, name, key), holder in ((a, h) for a, h in found.items() if a not in differing and mine[a] == _PART):
        holder[key] = with_part(params[name], holder[key])  # type: ignore[index]
    section["plain_state"] = {"entries": addresses}
    if differing or any(has_packed):
        section["plain_state"] |= _one_row_a_shard(pack(own | packed), topology)
        section["plain_state"]["differing"] = sorted({str(key) for _, _, key in differing})
    if optimizers:
        checkpoint["optimizer_states"] = optimizers


def _one_row_a_shard(data: Tensor, topology: Topology) -> dict[str, Any]:
    lengths = topology.replica.host.gather(len(data))
    row = torch.nn.functional.pad(data, (0, max(lengths) - len(data)))
    return {"lengths": lengths, "rows": one_row_a_peer(topology.submesh(with_replicas=False, with_tensor=True), row)}


def put_back(checkpoint: dict[str, Any], topology: Topology, file: Location, weights_only: bool | None) -> None:
    """Give this rank the entries that were saved for its shard."""
    section = checkpoint.get(SECTION, {})
    saved, optimizers = section.get("plain_state", {}), checkpoint.get("optimizer_states")
    if "rows" not in saved or not optimizers:
        return
    if section["mesh"][1:] != list(topology.mesh.shape[1:]):
        if not saved["differing"]:
            rank_zero_warn(UNQUANTIZED)
            return
        sizes = zip(("shard_size", "tensor_parallel_size"), section["mesh"][1:], strict=False)
        raise ValueError(
            f"The optimizer's state ({listed(saved['differing'])}) differs from shard to shard and does not have the shard's shape, so it cannot be split in another way."
            f" Resume with {' and '.join(f'`{name}={size}`' for name, size in sizes)}, or load only the weights."
        )
    data = local(saved.pop("rows"))[0, : saved["lengths"][topology.replica.host.rank]]
    positions = [{name: place for place, name in enumerate(names)} for names in section["optimizer_params"]]
    for (number, name, key), value in integrity.load(io.BytesIO(data.numpy().data), file, weights_only).items():
        holder = optimizers[number]
        if name is not None:
            holder = holder["state"].setdefault(positions[number].get(name, name), {})
        holder[key] = with_part(holder[key], value) if is_packed(value) and key in holder else value


def plain_keys(section: dict[str, Any], number: int) -> dict[str, set[Any]]:
    """For each parameter of an optimizer, the entries that must not become ``DTensor``s."""
    keys: dict[str, set[Any]] = {}
    for optimizer, name, key in section.get("plain_state", {}).get("entries", ()):
        if optimizer == number:
            keys.setdefault(name, set()).add(key)
    return keys


def warn_if_from_one_shard(checkpoint: dict[str, Any]) -> None:
    """Format 1 took plain entries from rank 0, even those that were shaped like its shard."""
    section, weights = checkpoint.get(SECTION, {}), checkpoint["state_dict"]
    if section.get("format") != 1:
        return
    partial = set()
    for _, name, holder in _holders(checkpoint.get("optimizer_states", []), section["optimizer_params"]):
        if shape := tuple(getattr(weights.get(name), "shape", ())):
            first = (chunk(shape[0], section["mesh"][1], 0).stop, *shape[1:])
            partial |= {
                key for key, value in holder.items() if isinstance(value, Tensor) and shape != value.shape == first
            }
    if partial:
        rank_zero_warn(
            f"The checkpoint holds only rank 0's shard of the optimizer's {listed(sorted(map(str, partial)))}, so the resumed run will differ from the unbroken one."
        )

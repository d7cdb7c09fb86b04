"""Optimizer state that is not made of ``DTensor``s, although its parameter is sharded.

A checkpoint takes a plain value from its first rank, which is right only if all ranks have the same. So the ranks of a
replica compare such entries. One that has the shape of the shard everywhere is saved as the full tensor, and resumes
on any mesh. Any other that differs is saved for each shard, and resumes with the same ``shard_size``.

A quantized shard, such as torchao's, is saved in both ways: as it is, and with its values as a part of the whole tensor.
"""

import io
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.checkpoint.format.snapshot import pack
from lightning_hsdp.checkpoint.schema import MeshSizes, PlainState, Section, StateAddress
from lightning_hsdp.checkpoint.storage import integrity
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.mesh.axes import SHARD
from lightning_hsdp.mesh.flat import as_bytes, is_packed, unpacked
from lightning_hsdp.mesh.placement import chunk, one_row_a_peer, with_part
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.support.messages import listed, rank_zero_warn

# The fingerprint of a tensor whose values may differ, since it is a shard of one full tensor.
_LIKE_SHARD = "shaped like the shard"
UNQUANTIZED = "The optimizer's quantized state was saved with another `shard_size` or layout. It keeps its values, but goes on unquantized, which takes more memory."


def _state_dicts(
    optimizers: list[dict[str, Any]], names: list[list[str]] | None
) -> Iterator[tuple[int, str | None, dict[Any, Any]]]:
    """Each dict that has entries, with the optimizer's number and the parameter's name, as in a `StateAddress`."""
    for number, (optimizer, own_names) in enumerate(zip(optimizers, names or (), strict=False)):
        yield number, None, optimizer
        for key, state in optimizer.get("state", {}).items():
            if isinstance(state, dict):
                name = own_names[key] if isinstance(key, int) and key < len(own_names) else key
                yield number, name, state


def _editable(optimizer: dict[str, Any]) -> dict[str, Any]:
    """A copy of a ``state_dict``, which contains the optimizer's live dicts."""
    states = {key: dict(each) if isinstance(each, dict) else each for key, each in optimizer.get("state", {}).items()}
    return {**optimizer, "state": states} if states else dict(optimizer)


def _fingerprint(value: object, param: Tensor | None) -> str | int:
    if param is None or not isinstance(value, Tensor) or value.layout != torch.strided:
        return checksum(value)
    return _LIKE_SHARD if value.shape == local(param).shape else checksum(value)


def checksum(value: object) -> int:
    total = 0
    for leaf in tree_leaves(value):
        if isinstance(leaf, int | float | str | None):
            total = zlib.crc32(repr(leaf).encode(), total)
        else:
            is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided
            tensor = unpacked(leaf.cpu()) if is_dense else pack(leaf)
            total = zlib.crc32(as_bytes(tensor).numpy().data, total)
    return total


def _is_plain(name: str | None, key: object, value: object) -> bool:
    """Whether the ranks must compare an entry. They all have the same step count."""
    if isinstance(value, DTensor) or key == ("state" if name is None else "step"):
        return False
    return not any(isinstance(leaf, DTensor) for leaf in tree_leaves(value))


def set_apart(
    checkpoint: dict[str, Any],
    section: Section,
    params: Mapping[str, Tensor],
    updated_whole: set[str],
    topology: Topology,
) -> None:
    """Move the entries that differ between shards from ``optimizer_states`` to the section, on all ranks of a replica.

    ``updated_whole`` names the parameters that are not updated on shards, whose entries stay as they are.
    """
    optimizers = [_editable(optimizer) for optimizer in checkpoint.get("optimizer_states", ())]
    containers: dict[StateAddress, dict[Any, Any]] = {}
    fingerprints: dict[StateAddress, str | int] = {}
    quantized: dict[StateAddress, Tensor] = {}
    for number, name, state in _state_dicts(optimizers, section.optimizer_params):
        if name in updated_whole:
            continue
        param = params.get(name) if name else None
        for key, value in state.items():
            address = number, name, key
            if isinstance(value, DTensor) and is_packed(local(value)):
                quantized[address] = local(value).cpu()
                state[key] = with_part(value, unpacked(quantized[address]))
            if not _is_plain(name, key, value):
                continue
            fingerprint = _fingerprint(value, param)
            # The moments of a parameter that is not sharded here become shards in a run that shards it.
            if fingerprint != _LIKE_SHARD or isinstance(param, DTensor):
                containers[address] = state
                fingerprints[address] = fingerprint

    by_rank, has_quantized = zip(*topology.replica.host.gather((fingerprints, bool(quantized))), strict=True)
    addresses = list(dict.fromkeys(address for each in by_rank for address in each))
    if not (addresses or any(has_quantized)):
        return
    differing = {address for address in addresses if len({each.get(address) for each in by_rank}) > 1}
    own: dict[StateAddress, object] = {}
    for address, state in containers.items():
        _, name, key = address
        if address in differing:
            # The groups name the parameters, so the first rank's also stay in their place.
            own[address] = state[key] if key == "param_groups" else state.pop(key)
        elif name is not None and fingerprints[address] == _LIKE_SHARD:
            state[key] = with_part(params[name], state[key])

    section.plain_state = PlainState(addresses)
    if differing or any(has_quantized):
        _add_rows(section.plain_state, pack({**own, **quantized}), topology)
        section.plain_state.differing = sorted({str(key) for _, _, key in differing})
    if optimizers:
        checkpoint["optimizer_states"] = optimizers


def _add_rows(saved: PlainState, data: Tensor, topology: Topology) -> None:
    saved.lengths = topology.replica.host.gather(len(data))
    row = torch.nn.functional.pad(data, (0, max(saved.lengths) - len(data)))
    saved.rows = one_row_a_peer(topology.submesh(with_replicas=False, with_tensor=True), row)


def put_back(
    checkpoint: dict[str, Any], section: Section, topology: Topology, file: Location, weights_only: bool | None
) -> None:
    """Move the entries that were saved for this rank's shard from the section to ``optimizer_states``."""
    saved = section.plain_state
    optimizers = checkpoint.get("optimizer_states")
    if saved is None or saved.rows is None or not optimizers:
        return
    assert section.mesh is not None and saved.lengths is not None
    if not section.mesh.splits_model_like(MeshSizes.of(topology.mesh)):
        if not saved.differing:
            rank_zero_warn(UNQUANTIZED)
            return
        arguments = " and ".join(f"`{name}={size}`" for name, size in section.mesh.replica_arguments().items())
        raise ValueError(
            f"The optimizer's state ({listed(saved.differing)}) differs from shard to shard and does not have the shard's shape, so it cannot be split in another way."
            f" Resume with {arguments}, or load only the weights."
        )
    data = local(saved.rows)[0, : saved.lengths[topology.replica.host.rank]]
    saved.rows = None
    entries = integrity.load(io.BytesIO(data.numpy().data), file, weights_only)
    positions = [{name: place for place, name in enumerate(names)} for names in section.optimizer_params or ()]
    for (number, name, key), value in entries.items():
        state = optimizers[number]
        if name is not None:
            state = state["state"].setdefault(positions[number].get(name, name), {})
        state[key] = with_part(state[key], value) if is_packed(value) and key in state else value


def plain_keys(section: Section, number: int) -> dict[str | None, set[object]]:
    """For each parameter of an optimizer, the entries that must not become ``DTensor``s."""
    keys: dict[str | None, set[object]] = {}
    if section.plain_state is not None:
        for optimizer, name, key in section.plain_state.entries:
            if optimizer == number:
                keys.setdefault(name, set()).add(key)
    return keys


def warn_if_from_one_shard(checkpoint: dict[str, Any], section: Section) -> None:
    """Format 1 took plain entries from rank 0, even those that were shaped like its shard."""
    if section.format != 1 or section.mesh is None:
        return
    partial = set()
    for _, name, state in _state_dicts(checkpoint.get("optimizer_states", []), section.optimizer_params):
        shape = tuple(getattr(checkpoint["state_dict"].get(name), "shape", ()))
        if not shape:
            continue
        first_shard = (chunk(shape[0], section.mesh.size_of(SHARD), 0).stop, *shape[1:])
        if first_shard != shape:
            partial |= {key for key, value in state.items() if isinstance(value, Tensor) and value.shape == first_shard}
    if partial:
        rank_zero_warn(
            f"The checkpoint holds only rank 0's shard of the optimizer's {listed(sorted(map(str, partial)))}, so the resumed run will differ from the unbroken one."
        )

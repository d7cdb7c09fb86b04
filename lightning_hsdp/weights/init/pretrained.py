"""Filling models from safetensors files as ``from_pretrained`` would, each rank reading only its own rows."""

import hashlib
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.support.messages import listed, rank_zero_warn
from lightning_hsdp.weights import loaded, weight_files
from lightning_hsdp.weights.huggingface import adapters, conversions, models
from lightning_hsdp.weights.init.matching import KeyMatch, StoredTensor, uses_of
from lightning_hsdp.weights.slots import Slot, plain_name, slots_of, walk


def holds_users_weights(slot: Slot) -> bool:
    by_transformers = not slot.tensor.is_meta and any(map(models.came_from_pretrained, slot.paths[0]))
    return by_transformers or loaded.was_loaded(slot)


class Pretrained:
    """Made on all ranks at once, and before any slots are, since the files may untie tensors.

    ``restored`` are names that a checkpoint gives values to, so that nothing needs saying about those that they have.
    """

    def __init__(
        self, root: nn.Module, pretrained: Mapping[str, str] | None, ranks: HostGroup, restored: Collection[str] = ()
    ) -> None:
        self._root = root
        self._ranks = ranks
        self._restored = restored
        # By the name of the slot.
        self._stored: dict[str, StoredTensor] = {}
        self._filled: list[tuple[KeyMatch, str]] = []
        for name, source in (pretrained or {}).items():
            self._add(name, source)

    @classmethod
    def after_load(cls, root: nn.Module, pretrained: Mapping[str, str], keys: Collection[str]) -> "Pretrained":
        """In one process, for a model into which a checkpoint's ``keys`` have been loaded. Later runs spare those too."""
        loaded.mark(slot for slot in slots_of(root) if any(name in keys for name in slot.names))
        result = cls(root, pretrained, HostGroup(), keys)
        result.check_replaced_values()
        return result

    def __contains__(self, slot: Slot) -> bool:
        return slot.name in self._stored

    def read(self, slot: Slot, rows: slice | None = None) -> Tensor:
        return self._stored[slot.name].read(rows)

    def fill(self, slot: Slot, rows: slice | None, device: torch.device) -> None:
        """Install a whole tensor in which only ``rows`` are set: sharding keeps no others."""
        value = torch.empty(slot.tensor.shape, dtype=slot.tensor.dtype, device=device)
        if rows is None or rows.stop > rows.start:
            value[... if rows is None else rows] = self.read(slot, rows)
        slot.put(value)

    def finish(self) -> None:
        """Once the models are filled, leave on them what saving and later runs need to know."""
        for match, resolved in self._filled:
            loaded.mark_pretrained(match.model, match.source, resolved)
            if models.is_model(match.model):
                conversions.remember_transforms(match.model, match.transforms)
                models.label(match.model, weight_files.without_revision(match.source))

    def check_replaced_values(self) -> None:
        """On all ranks, before any slot is filled: warn of values that the files replace, or refuse if they may be loaded."""
        if self._filled:
            filled = [slot for slot in slots_of(self._root) if slot in self]
            self._ranks.on_first(lambda: self._check_unknown_values(filled))
            self._warn_of_replaced_values(filled)

    def refuse_to_replace(self, unknown: Sequence[Slot]) -> None:
        """For tensors whose values may be the user's. A checkpoint that is about to set them settles the matter."""
        if names := [slot.name for slot in unknown if plain_name(slot.name) not in self._restored]:
            raise ValueError(
                f"`pretrained` would replace values that you may have loaded, since these tensors are older than the strategy: {listed(names, 3)}."
                " Create the strategy before the model, or build the model in `configure_model`, under `trainer.init_module(empty_init=True)` or on the meta device."
                " To keep the values, leave out `pretrained`."
            )

    def _add(self, name: str, source: str) -> None:
        ranks = self._ranks
        model = ranks.together(lambda: pretrained_target(self._root, name))
        # Every rank starts from rank 0's values, so only what the user has done there counts.
        kept = ranks.on_first(lambda: self._kept(model, source))
        if kept is None:
            return
        resolved, path = weight_files.resolve(source, ranks)
        files = ranks.together(lambda: weight_files.WeightFiles(source, path, models.is_model(model)))
        _check_same_files(source, files, ranks)
        match = ranks.together(lambda: KeyMatch(model, source, files))
        apart = ranks.on_first(match.stored_separately)
        ranks.together(lambda: self._choose_slots(match, apart, kept))
        ranks.together(lambda: _read_settings(match))
        self._filled.append((match, resolved))

    def _kept(self, model: nn.Module, source: str) -> set[str] | None:
        """The names of the model's tensors that hold the user's weights, or None if the files have nothing to add."""
        wanted = {id(use.slot.tensor) for use in uses_of(model)}
        slots = [slot for slot in slots_of(self._root) if id(slot.tensor) in wanted]
        kept = [slot for slot in slots if holds_users_weights(slot)]
        if not loaded.came_from(model, source):
            warn_unused(source, [slot.name for slot in kept if plain_name(slot.name) not in self._restored])
        return None if kept and len(kept) == len(slots) else {name for slot in kept for name in slot.names}

    def _choose_slots(self, match: KeyMatch, apart: list[str], kept_names: set[str]) -> None:
        match.untie(apart)
        slots = slots_of(self._root)
        kept = {id(slot.tensor) for slot in slots if slot.name in kept_names}
        match.widen(kept)
        stored = match.stored_tensors(kept)
        self._stored.update({slot.name: stored[id(slot.tensor)] for slot in slots if id(slot.tensor) in stored})

    def _check_unknown_values(self, filled: list[Slot]) -> None:
        """Nothing is lost if they equal the files' values, as a meta model's constant buffers may."""
        unknown = [s for s in filled if loaded.has_unknown_values(s) and plain_name(s.name) not in self._restored]
        if not all(map(self._equals_stored, unknown)):
            self.refuse_to_replace(unknown)

    def _equals_stored(self, slot: Slot) -> bool:
        tensor = slot.tensor
        return not isinstance(tensor, DTensor) and self.read(slot).to(tensor.dtype).equal(tensor.detach().cpu())

    def _warn_of_replaced_values(self, filled: list[Slot]) -> None:
        real = [slot for slot in filled if slot.is_parameter and not slot.tensor.is_meta]
        # A few constructors make a vector on the host whatever the default device is.
        if any(slot.tensor.ndim > 1 and plain_name(slot.name) not in self._restored for slot in real):
            rank_zero_warn(
                f"`pretrained` replaces values that these already have: {listed([slot.name for slot in real], 3)}."
                " If they are only a random start, build the model on the meta device, which takes no memory."
            )


def _read_settings(match: KeyMatch) -> None:
    folder = match.files.folder
    if folder is not None and models.is_model(match.model):
        models.read_generation_config(match.model, folder)
        if (folder / "adapter_config.json").is_file():
            rank_zero_warn(f"`pretrained` reads the base model in {match.source!r}, and not the adapter beside it.")


def warn_unused(source: str, names: list[str]) -> None:
    if names:
        rank_zero_warn(
            f"`pretrained` is not applied to weights that have already been loaded or trained: {listed(names, 3)}."
            f" To start from {source!r}, build the model anew, on the meta device."
        )


def warn_if_other_source(root: nn.Module, pretrained: Mapping[str, str] | None, restored: Collection[str]) -> None:
    """For a model that stays as an earlier run has sharded it."""
    for name, source in (pretrained or {}).items():
        if not loaded.came_from(model := pretrained_target(root, name), source):
            inside = set(map(id, model.parameters()))
            names = [plain_name(key) for key, param in root.named_parameters() if id(param) in inside]
            warn_unused(source, [key for key in names if key not in restored])


def _check_same_files(source: str, files: weight_files.WeightFiles, ranks: HostGroup) -> None:
    outline = sorted((key, tuple(tensor.shape), str(tensor.dtype)) for key, tensor in files.tensors.items())
    mine = hashlib.sha256(repr(outline).encode()).digest()
    first = ranks.first(mine)

    def compare() -> None:
        if mine != first:
            raise ValueError(
                f"`pretrained` must be the same on every node, but {source!r} has other tensors on rank {ranks.rank} than on rank 0."
            )

    ranks.together(compare)


def pretrained_target(root: nn.Module, name: str) -> nn.Module:
    """The module that the files describe: the transformers model inside, if there is one."""
    try:
        module = root.get_submodule(name)
    except AttributeError as error:
        raise ValueError(f"The keys of `pretrained` must name submodules, but the model has no {name!r}.") from error
    found = models.outermost(module, models.is_model) or {"": module}
    if len(found) > 1:  # An adapter may have a small model of its own.
        paths = dict(walk(module))
        found = {key: model for key, model in found.items() if not adapters.belongs_to_adapter(paths[f"{key}."])}
    if len(found) > 1:
        raise ValueError(
            f"`pretrained` must say which model it is for, since there are several: {', '.join(found)}."
            f" Write it as a mapping, such as {{{next(iter(found))!r}: ...}}."
        )
    return next(iter(found.values()))

"""Pairing the tensors of one model with the keys of its files, and saying where they differ."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_hsdp.support.messages import listed, rank_zero_info, rank_zero_warn
from lightning_hsdp.weights.huggingface import adapters, conversions, models
from lightning_hsdp.weights.slots import Slot, plain_name, slots_of
from lightning_hsdp.weights.weight_files import WeightFiles, quantized

_COMPARED_AT_ONCE = 2**24


@dataclass
class StoredTensor:
    """Where in the files a tensor's value is."""

    files: WeightFiles
    conversion: conversions.Conversion
    name: str

    @property
    def outline(self) -> Tensor:
        return self.conversion.outputs[self.name]

    def read(self, rows: slice | None = None) -> Tensor:
        if self.conversion.function is None:
            return self.files.read(self.conversion.inputs[0], rows)
        whole = self.conversion.run({key: self.files.read(key) for key in self.conversion.inputs})[self.name]
        return whole if rows is None else whole[rows]

    def equals(self, other: "StoredTensor") -> bool:
        shape = self.outline.shape
        if shape != other.outline.shape:
            return False
        parts: list[slice | None] = [None]
        if self.outline.numel() > _COMPARED_AT_ONCE:
            step = max(1, _COMPARED_AT_ONCE * shape[0] // self.outline.numel())
            parts = [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]
        return all(self.read(rows).double().equal(other.read(rows).double()) for rows in parts)


@dataclass
class NamedUse:
    """One name of a tensor, as the model would have it without PEFT."""

    name: str
    slot: Slot
    holder: tuple[nn.Module, str]
    is_copy: bool


def uses_of(model: nn.Module) -> Iterator[NamedUse]:
    """The tensors that the model's files should hold."""
    persistent = set(map(plain_name, model.state_dict()))
    for slot in slots_of(model):
        for name, holder, path in zip(map(plain_name, slot.names), slot.holders, slot.paths, strict=True):
            if name in persistent and not adapters.belongs_to_adapter(path):
                yield NamedUse(adapters.base_name(name, path), slot, holder, adapters.is_trainable_copy(name))


class KeyMatch:
    """One model's tensors beside one source's keys."""

    def __init__(self, model: nn.Module, source: str, files: WeightFiles) -> None:
        self.model = model
        self.source = source
        self.files = files
        self._uses = list(uses_of(model))
        wanted = {use.name: _outline(use.slot.tensor) for use in self._uses}
        try:
            found, self.transforms = conversions.for_loading(model, wanted, files.tensors)
        except ValueError as error:
            if "quantization_config" in files.config:
                raise quantized(source, "its config has a `quantization_config`") from error
            raise ValueError(f"`pretrained` must fit the model, but {source!r} does not. {error}") from error
        self._stored = {
            name: StoredTensor(files, each, name) for each in found for name in each.outputs if name in wanted
        }
        read = {key for each in found for key in each.inputs}
        self._extra = [key for key in files.tensors if key not in read]
        self._refuse_quantized(wanted)

    def _refuse_quantized(self, wanted: dict[str, Tensor]) -> None:
        """There are many formats. All store narrow numbers, or tensors that are needed to make sense of the weights."""
        stored = self.files.tensors
        declared = "quantization_config" in self.files.config
        parameters = {use.name for use in self._uses if use.slot.is_parameter and use.slot.tensor.is_floating_point()}
        for name in filter(parameters.__contains__, self._stored):
            for key in self._stored[name].conversion.inputs:
                tensor = stored[key]
                if not tensor.is_floating_point() or (tensor.itemsize == 1 and (declared or self._extra)):
                    raise quantized(self.source, f"`{key}` is stored as {tensor.dtype}")
        if packed := [key for key in self._extra if _is_packed(stored[key])]:
            lacking = {_layer(name) for name in parameters if name not in self._stored}
            prefix = getattr(self.model, "base_model_prefix", "")
            for key in packed:
                if {_layer(key), f"{prefix}.{_layer(key)}", _layer(key).removeprefix(f"{prefix}.")} & lacking:
                    raise quantized(self.source, f"it has `{key}` in place of that layer's weight")
        if declared and (packed or any("scale" in key for key in self._extra)):
            raise quantized(self.source, "its config has a `quantization_config`")

    def _by_slot(self) -> dict[Slot, list[NamedUse]]:
        """In each list, the name that the others are tied to comes first."""
        groups: dict[Slot, list[NamedUse]] = {}
        ties = models.declared_ties(self.model)
        for use in sorted(self._uses, key=lambda use: use.name in ties):
            groups.setdefault(use.slot, []).append(use)
        return groups

    def stored_separately(self) -> list[str]:
        """The names that the model ties to another, though the files give them a value of their own."""
        names = []
        for uses in self._by_slot().values():
            stored = [self._stored[name] for name in dict.fromkeys(use.name for use in uses) if name in self._stored]
            names += [each.name for each in stored[1:] if not each.equals(stored[0])]
        return names

    def untie(self, names: list[str]) -> None:
        """As ``from_pretrained`` does, where only the config asked for the tie. The user's own ties are kept."""
        ties = set(models.declared_ties(self.model))
        for use in self._uses:
            if use.name in names and use.name in ties and not use.is_copy:
                models.untie(self.model, use.name, use.slot, use.holder)
        if untied := [name for name in names if name in ties]:
            rank_zero_info(
                f"The config ties these, but {self.source!r} holds them apart, so they are not tied: {listed(untied)}"
            )
        if kept := [name for name in names if name not in ties]:
            taken = "first" if models.is_model(self.model) else "last"
            rank_zero_warn(
                f"The model ties these to other tensors, but {self.source!r} gives them values of their own: {listed(kept)}."
                f" They stay tied, and take the value of their {taken} name."
            )
        if untied:
            self._uses = list(uses_of(self.model))

    def widen(self, kept: set[int]) -> None:
        """Make float32 what ``from_pretrained`` would keep so."""
        dtype = next(
            (use.slot.tensor.dtype for use in self._uses if use.slot.tensor.is_floating_point()), torch.float32
        )
        names = set(models.kept_in_float32(self.model, dtype, self._stored))
        for use in self._uses:
            if use.name in names and use.slot.tensor.dtype == dtype and id(use.slot.tensor) not in kept:
                use.slot.tensor.data = use.slot.tensor.data.float()

    def stored_tensors(self, kept: set[int]) -> dict[int, StoredTensor]:
        """By the identity of each tensor, apart from those that are to be kept. Reports the differences."""
        groups = self._by_slot()
        by_name = dict(self._stored)
        for uses in groups.values():
            stored = [self._stored[use.name] for use in uses if use.name in self._stored]
            if stored:
                # `load_state_dict` leaves a tied tensor with its last value. A copy that PEFT made goes by its name.
                chosen = stored[0 if models.is_model(self.model) else -1]
                by_name.update({use.name: chosen for use in uses if not use.is_copy})
        body = set(map(id, getattr(self.model, "base_model", self.model).state_dict(keep_vars=True).values()))

        found = {}
        missing = []
        misshapen = []
        # A misshapen head starts anew, but a misshapen body is another model.
        fatal = False
        for slot, uses in groups.items():
            name = uses[0].name
            tensor = slot.tensor
            if id(tensor) in kept:
                continue
            if name not in by_name:
                missing.append(name)
            elif (shape := by_name[name].outline.shape) != tensor.shape:
                misshapen.append(f"{name} ({tuple(shape)} in the files, {tuple(tensor.shape)} in the model)")
                fatal |= id(tensor) in body
            else:
                found[id(tensor)] = by_name[name]
        kinds = {"Missing": missing, "Extra": self._extra, "Misshapen": misshapen}
        report = "".join(
            f"\n  {kind}: {listed(list(dict.fromkeys(names)), 20)}" for kind, names in kinds.items() if names
        )
        if fatal or not self._stored:
            raise ValueError(f"`pretrained` must fit the model, but {self.source!r} does not.{report}")
        if missing or misshapen:
            rank_zero_warn(
                f"{self.source!r} does not cover the model. The rest starts from its own initialization.{report}"
            )
        else:
            rank_zero_info(f"Reading pretrained weights from {self.source!r}.{report}")
        return found


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _is_packed(tensor: Tensor) -> bool:
    """Older files have masks and positions, which are bool or int64."""
    is_narrow = tensor.itemsize == 1 if tensor.is_floating_point() else tensor.itemsize <= 4
    return is_narrow and tensor.dtype != torch.bool

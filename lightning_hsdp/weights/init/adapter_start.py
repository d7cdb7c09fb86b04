"""Starting adapters from the pretrained weights, where PEFT had only the empty model's to go by.

DoRA takes the norms of the base weights, PiSSA moves a part of them into the adapter, and a prompt may begin as some
words' embeddings. To serve all such methods alike, rank 0 has PEFT adapt a copy of the base model whose weights are
read from the files one at a time, as PEFT asks for them. If it asks for any, the copy's adapter replaces the model's.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.weights import loaded
from lightning_hsdp.weights.huggingface import adapters
from lightning_hsdp.weights.init.lazy_tensors import LazyTensors
from lightning_hsdp.weights.init.pretrained import Pretrained, holds_users_weights
from lightning_hsdp.weights.slots import Slot, plain_name, slots_of

# The name of a module, of one of its dicts, and a key of that.
_DictEntry = tuple[str, str, Hashable]


class AdapterStart:
    """Made on all ranks at once. Only rank 0 gets values for slots, and the others are to take them from there."""

    def __init__(
        self,
        root: nn.Module,
        slots: list[Slot],
        pretrained: Pretrained,
        initialize: Callable[[list[Slot]], None],
        ranks: HostGroup,
    ) -> None:
        self._slots = slots
        self._pretrained = pretrained
        self._initialize = initialize
        self._values: dict[str, Tensor] = {}
        self._weights = LazyTensors()

        def plan() -> tuple[set[str], dict[_DictEntry, Tensor]]:
            extras: dict[_DictEntry, Tensor] = {}
            for name, model in adapters.beyond_plain_lora(root).items():
                extras |= self._start_again(f"{name}." if name else "", model)
            return set(self._values), extras

        self._names, extras = ranks.on_first(plan)
        for (module, table, key), tensor in extras.items():
            vars(root.get_submodule(module))[table][key] = tensor

    def __contains__(self, slot: Slot) -> bool:
        return slot.name in self._names

    def fill(self, slot: Slot, device: torch.device) -> None:
        value = torch.zeros(slot.tensor.shape, dtype=slot.tensor.dtype, device=device)
        if slot.name in self._values:
            with self._weights.loading():  # It may be a view of a base weight.
                computed = self._values[slot.name].detach().clone()
            value.copy_(computed)
            del self._values[slot.name]
        slot.put(value)

    def _start_again(self, prefix: str, model: nn.Module) -> dict[_DictEntry, Tensor]:
        """Keeps the values of slots, and returns those of other tensors."""
        inside = set(map(id, (*model.parameters(), *model.buffers())))
        slots = [slot for slot in self._slots if id(slot.tensor) in inside]
        is_filled = any(map(self._pretrained.__contains__, slots))
        if is_filled:
            adapters.refuse_renumbered_layers(model)
        tables = dict(_tensors_in_dicts(model))
        if not (is_filled or any(tensor.is_meta for tensor in tables.values())):
            return {}

        self._weights.was_read = False
        unknown = list(filter(loaded.has_unknown_values, slots))
        again = self._adapt_copy(model, slots, is_filled)
        replaces = is_filled and self._weights.was_read
        if replaces:
            results = {plain_name(prefix + name): each.tensor for each in slots_of(again) for name in each.names}
            self._keep_values(slots, results)
            self._pretrained.refuse_to_replace([slot for slot in unknown if slot.name in self._values])
        extras = {(plain_name(f"{name}."), *rest): tensor for (name, *rest), tensor in _tensors_in_dicts(again)}
        with self._weights.loading():
            return {
                ((prefix + name).rstrip("."), table, key): extras[plain_name(f"{name}."), table, key].detach().clone()
                for (name, table, key), tensor in tables.items()
                if tensor.is_meta or replaces
            }

    def _keep_values(self, slots: list[Slot], results: dict[str, Tensor]) -> None:
        """Keep the copy's adapter, and the base weights that its start has rewritten."""
        for slot in slots:
            result = next((results[name] for name in map(plain_name, slot.names) if name in results), None)
            if result is None or holds_users_weights(slot):
                continue
            if result.shape != slot.tensor.shape:
                raise _cannot_start(f"`{slot.name}` comes out in another shape")
            is_copy = adapters.is_trainable_copy(slot.name)
            if adapters.belongs_to_adapter(slot.paths[0]) or not (is_copy or self._weights.is_as_read(result)):
                self._values[slot.name] = result

    def _adapt_copy(self, model: nn.Module, slots: list[Slot], is_filled: bool) -> nn.Module:
        def read(slot: Slot) -> Tensor:
            if slot in self._pretrained:
                return self._pretrained.read(slot)
            if slot.tensor.is_meta and is_filled:  # Such as a new head.
                self._initialize([slot])
            return torch.zeros((), device="cpu") if slot.tensor.is_meta else slot.tensor.detach()

        readers = {id(slot.tensor): partial(read, slot) for slot in slots}
        bare = adapters.hollow_copy(
            adapters.base_of(model), lambda old: self._weights.tensor(old, readers[id(old)]), without_adapters=True
        )
        try:
            with warnings.catch_warnings(), torch.random.fork_rng([]), torch.device("cpu"), self._weights.loading():
                warnings.simplefilter("ignore")  # PEFT has said it all once.
                return adapters.adapt_like(model, bare)
        except Exception as error:
            raise _cannot_start(f"{type(error).__name__}: {error}") from error


def _tensors_in_dicts(model: nn.Module) -> Iterator[tuple[_DictEntry, Tensor]]:
    """PEFT keeps some tensors, such as indices, in plain dicts by the adapter's name."""
    for name, module in model.named_modules():
        if not adapters.is_from_peft(module):
            continue
        for attribute, table in list(vars(module).items()):
            if type(table) is dict and not attribute.startswith("_"):
                yield from (((name, attribute, key), t) for key, t in table.items() if isinstance(t, Tensor))


def _cannot_start(cause: str) -> ValueError:
    return ValueError(
        f"`pretrained` cannot start this PEFT adapter from the weights in the files ({cause})."
        " Load the base model with `from_pretrained` before you add the adapter, and leave `pretrained` out."
    )

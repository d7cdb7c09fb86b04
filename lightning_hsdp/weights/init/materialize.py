"""Giving values to the tensors of one unit that are still on the meta device."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import TypeGuard

import torch
from torch import Tensor, nn

from lightning_hsdp._torch.modules import metric_defaults
from lightning_hsdp.support.messages import listed
from lightning_hsdp.weights import huggingface
from lightning_hsdp.weights.init.dry_run import DryRun, HideOtherTensors, swapped_for_meta
from lightning_hsdp.weights.init.recording import Recording, is_unset, unset_like
from lightning_hsdp.weights.slots import ModulePath, Slot, children_first

# It initializes the module at the end of the path.
_Initializer = Callable[[ModulePath], None]


class Materializer:
    """Takes each value from the first source that has one.

    1. The user's ``param_init_fn``.
    2. What the constructor did, if it was recorded. Hugging Face's constructors skip their scheme on the meta device,
       so for their tensors this comes last.
    3. The modules' own methods: ``reset_parameters``, ``_init_weights(module)`` and ``init_weights``.

    A ``reset_parameters`` that the script has replaced on a module then runs on the values from 2 or 3, since scripts
    leave that call to FSDP. If the script has initialized the tensor itself after building it, that stands.
    """

    def __init__(
        self,
        root: nn.Module,
        slots: list[Slot],
        recording: Recording,
        param_init_fn: Callable[[nn.Module], None] | None,
        device: torch.device,
    ) -> None:
        self._root = root
        self._recording = recording
        self._param_init_fn = param_init_fn
        self._device = device
        # Modules go by their identity here, because a metric's hash changes with its tensors.
        self._below = _by_ancestor(slots)
        # Of the slots below each module, those that may still be on the meta device.
        self._waiting = {module: list(below) for module, below in self._below.items()}
        self._dry_runs: dict[tuple[_Initializer, int], DryRun] = {}

    @cached_property
    def _order(self) -> dict[int, int]:
        return {id(module): index for index, module in enumerate(children_first(self._root))}

    @cached_property
    def _seed(self) -> int:
        return int(torch.randint(2**31, (), device="cpu"))

    def _replay(self, tensor: Tensor) -> Tensor | None:
        return self._recording.replay(tensor, self._device, self._seed)

    def fill(self, slots: list[Slot]) -> None:
        metas = {slot: slot.tensor for slot in slots}

        def replay(wanted: Callable[[Slot], bool]) -> None:
            for slot in slots:
                if slot.tensor.is_meta and wanted(slot) and (value := self._replay(metas[slot])) is not None:
                    slot.put(value)

        if self._param_init_fn:
            self._initialize(slots, self._call_param_init_fn, holders_only=True)
        replay(lambda slot: self._recording.was_written_late(metas[slot]))
        left = [slot for slot in slots if slot.tensor.is_meta]
        replay(lambda slot: not huggingface.initializes(slot.paths[0]))
        self._initialize([slot for slot in slots if slot.tensor.is_meta], _call_own_methods)
        replay(lambda slot: True)
        if unset := [slot.name for slot in slots if slot.tensor.is_meta]:
            raise _nothing_initializes(unset)
        replaced = [slot for slot in left if any(_has_replaced_reset(m) for path in slot.paths for m in path)]
        self._initialize(replaced, _call_replaced_reset, keeps_values=True)

    def fill_attributes(self) -> None:
        """Tensors that are neither parameters nor buffers, such as a mask or the state of a metric."""
        for prefix, module in self._root.named_modules():
            for table in (vars(module), *metric_defaults(module)):
                for name, value in table.items():
                    if type(value) is Tensor and value.is_meta:
                        if (real := self._replay(value)) is None:
                            raise _nothing_initializes([f"{prefix}.{name}".lstrip(".")])
                        table[name] = real

    def _call_param_init_fn(self, path: ModulePath) -> None:
        assert self._param_init_fn is not None
        self._param_init_fn(path[-1])

    def _initialize(
        self, slots: list[Slot], call: _Initializer, holders_only: bool = False, keeps_values: bool = False
    ) -> None:
        """Run ``call`` on the holders of ``slots`` and then on their ancestors, and keep whatever it set."""
        paths = {
            id(path[end - 1]): path[:end]
            for slot in slots
            for path in slot.paths
            for end in range(len(path) if holders_only else 1, len(path) + 1)
        }
        below = _by_ancestor(slots)
        exposed = set(slots)
        before = {slot: slot.tensor.detach() for slot in slots}

        def run_on(device: torch.device) -> dict[Slot, Tensor]:
            with swapped_for_meta(slots), torch.no_grad():
                for slot in slots:
                    slot.put(before[slot].to(device, copy=True) if keeps_values else unset_like(slot.tensor, device))
                for module in sorted(paths, key=self._order.__getitem__):
                    if holders_only or not self._replayed(call, paths[module], below[module], device):
                        # It may write anywhere, and must not reach finished or sharded tensors.
                        others = [slot for slot in self._below[module] if slot not in exposed]
                        with swapped_for_meta(others), HideOtherTensors(slots[0], exposed):
                            call(paths[module])
                return {slot: slot.tensor for slot in slots}

        try:
            values = run_on(self._device)
        except (RuntimeError, TypeError):
            if self._device.type == "cpu":
                raise
            # The device is faster, but under DDP this code runs on the host, and may use host tensors and generators.
            values = run_on(torch.device("cpu"))
        for slot, value in values.items():
            if not is_unset(value):
                slot.put(value.detach().to(self._device, slot.tensor.dtype))

    def _replayed(self, call: _Initializer, path: ModulePath, slots: list[Slot], device: torch.device) -> bool:
        """For a module that later units need too, take the effect of the call from its one dry run."""
        module = id(path[-1])
        waiting = self._waiting[module]
        dry_run = self._dry_runs.get((call, module))
        while waiting and not waiting[-1].tensor.is_meta:
            waiting.pop()
        if waiting and dry_run is None:
            dry_run = DryRun(partial(call, path), self._below[module])
            self._dry_runs[call, module] = dry_run
        # The last call is a real one, in case it sets attributes from the tensors. But one that seeds a generator of its
        # own would repeat the first unit's numbers.
        return dry_run is not None and bool(waiting or dry_run.has_generator) and dry_run.replay(slots, device)


def _by_ancestor(slots: list[Slot]) -> dict[int, list[Slot]]:
    found = defaultdict(list)
    for slot in slots:
        for module in {id(module) for path in slot.paths for module in path}:
            found[module].append(slot)
    return found


def _call_own_methods(path: ModulePath) -> None:
    module = path[-1]
    for name in ("reset_parameters", "_reset_parameters"):
        method = getattr(module, name, None)
        if _takes_arguments(method, 0):
            method()
    if huggingface.reset_adapters(path):
        return
    schemes = (getattr(owner, "_init_weights", None) for owner in reversed(path))
    if scheme := next((scheme for scheme in schemes if _takes_arguments(scheme, 1)), None):
        scheme(module)
    for name in ("_init_weights", "init_weights"):
        method = getattr(module, name, None)
        if _takes_arguments(method, 0) and not any(map(huggingface.is_model, module.modules())):
            method()


def _has_replaced_reset(module: nn.Module) -> bool:
    return _takes_arguments(vars(module).get("reset_parameters"), 0)


def _call_replaced_reset(path: ModulePath) -> None:
    if _has_replaced_reset(path[-1]):
        vars(path[-1])["reset_parameters"]()


def _nothing_initializes(names: list[str]) -> ValueError:
    return ValueError(
        f"Nothing initializes these tensors, which are on the meta device: {listed(names)}."
        " Set them in their module's `reset_parameters`, or pass `param_init_fn`."
    )


def _takes_arguments(method: object, number: int) -> TypeGuard[Callable[..., object]]:
    if not callable(method):
        return False
    try:
        inspect.signature(method).bind(*[None] * number)
    except (TypeError, ValueError):
        return False
    return True

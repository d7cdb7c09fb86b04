"""Giving values to the tensors of one unit that are still on the meta device."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from lightning_hsdp import _compat
from lightning_hsdp.sharding import huggingface
from lightning_hsdp.sharding.recording import Recording, is_unset, unset_like
from lightning_hsdp.sharding.slots import Slot, listed
from lightning_hsdp.sharding.units import children_first


class Materializer:
    """Takes each value from the first source that has one.

    1. The user's ``param_init_fn``.
    2. What the constructor did, if it was recorded. Hugging Face's constructors skip their scheme on the meta device,
       so for their tensors this comes last.
    3. The modules' own methods: ``reset_parameters``, ``_init_weights(module)`` and ``init_weights``.
    """

    def __init__(
        self,
        root: nn.Module,
        slots: list[Slot],
        recording: Recording,
        param_init_fn: Callable[[nn.Module], None] | None,
        device: torch.device,
    ) -> None:
        self._root, self._slots = root, slots
        self._recording, self._param_init_fn, self._device = recording, param_init_fn, device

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
            self._initialize(slots, self._call_param_init_fn)
        replay(lambda slot: not huggingface.initializes(slot.paths[0]))
        self._initialize([slot for slot in slots if slot.tensor.is_meta], _call_own_methods)
        replay(lambda slot: True)
        if unset := [slot.name for slot in slots if slot.tensor.is_meta]:
            raise _nothing_initializes(unset)

    def fill_attributes(self) -> None:
        """Tensors that are neither parameters nor buffers, such as a mask or the state of a metric."""
        for prefix, module in self._root.named_modules():
            for table in (vars(module), *_compat.metric_defaults(module)):
                for name, value in table.items():
                    if type(value) is Tensor and value.is_meta:
                        if (real := self._replay(value)) is None:
                            raise _nothing_initializes([f"{prefix}.{name}".lstrip(".")])
                        table[name] = real

    def _call_param_init_fn(self, path: tuple[nn.Module, ...]) -> None:
        assert self._param_init_fn is not None
        module = path[-1]
        if any(not tensor.is_meta for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))):
            self._param_init_fn(module)

    def _initialize(self, slots: list[Slot], call: Callable[[tuple[nn.Module, ...]], None]) -> None:
        """Run ``call`` on the holders of ``slots`` and then on their ancestors, and keep whatever it set."""
        if not slots:
            return
        paths = {path[end - 1]: path[:end] for s in slots for path in s.paths for end in range(1, len(path) + 1)}

        def run_on(device: torch.device) -> dict[Slot, Tensor]:
            with self._all_on_meta(), torch.no_grad():
                for slot in slots:
                    slot.put(unset_like(slot.tensor, device))
                for module in children_first(self._root):
                    if module in paths:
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

    @contextmanager
    def _all_on_meta(self) -> Iterator[None]:
        """An ancestor's method may write anywhere below it, and must not reach finished or sharded tensors."""
        before = {slot: slot.tensor for slot in self._slots}
        for slot, tensor in before.items():
            slot.put(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        try:
            yield
        finally:
            for slot, tensor in before.items():
                slot.put(tensor)


def _call_own_methods(path: tuple[nn.Module, ...]) -> None:
    module = path[-1]
    for name in ("reset_parameters", "_reset_parameters"):
        if _takes_arguments(method := getattr(module, name, None), 0):
            method()  # type: ignore[misc]
    if huggingface.reset_adapters(path):
        return
    schemes = (getattr(owner, "_init_weights", None) for owner in reversed(path))
    if scheme := next((scheme for scheme in schemes if _takes_arguments(scheme, 1)), None):
        scheme(module)
    for name in ("_init_weights", "init_weights"):
        method = getattr(module, name, None)
        if _takes_arguments(method, 0) and not any(map(huggingface.is_model, module.modules())):
            method()  # type: ignore[misc]


def _nothing_initializes(names: list[str]) -> ValueError:
    return ValueError(
        f"Nothing initializes these tensors, which are on the meta device: {listed(names)}."
        " Set them in their module's `reset_parameters`, or pass `param_init_fn`."
    )


def _takes_arguments(method: object, number: int) -> bool:
    try:
        inspect.signature(method).bind(*[None] * number)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    return True

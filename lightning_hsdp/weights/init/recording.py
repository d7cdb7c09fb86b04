"""Recording what constructors do to meta tensors, so that it can be done again with memory behind it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_hsdp._torch.names import require
from lightning_hsdp._torch.tensors import (
    OpOverload,
    TorchDispatchMode,
    storage_id,
    tree_leaves,
    tree_map_only,
    without_dispatch_modes,
    written_arguments,
)
from lightning_hsdp.mesh.flat import as_bytes
from lightning_hsdp.support.messages import rank_zero_warn
from lightning_hsdp.support.patches import Patches, temporarily

_Args = Sequence[object]
_Kwargs = dict[str, object]

_UNSET_BYTE = 0xA5
# These return at once for a meta tensor, so no operation shows them.
SKIP_META = ("init._no_grad_trunc_normal_", "init.orthogonal_", "init.dirac_", "init.sparse_")


def unset_like(tensor: Tensor, device: torch.device) -> Tensor:
    """A tensor that `is_unset` recognizes until something has written to it."""
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    as_bytes(result).fill_(0xFF if tensor.is_floating_point() else _UNSET_BYTE)  # 0xFF bytes are a NaN.
    return result


def is_unset(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.is_floating_point():
        return tensor.is_meta or bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((as_bytes(tensor) == _UNSET_BYTE).all())


class _Operation(NamedTuple):
    """One call in the log, with the meta tensors that it has made."""

    function: Callable[..., object]
    args: _Args
    kwargs: _Kwargs
    created: list[Tensor]


def _on_meta(tree: object) -> list[Tensor]:
    plain = (Tensor, torch.nn.Parameter)
    return [leaf for leaf in tree_leaves(tree) if type(leaf) in plain and leaf.is_meta]


class Recording:
    """A log of operations on meta tensors, by the storage that they write to."""

    def __init__(self) -> None:
        self._log: list[_Operation] = []
        self._writers: dict[int, list[int]] = {}
        self._created: set[int] = set()
        # The steps that wrote to a tensor after the block that built it.
        self._late_writes: set[int] = set()
        self._is_late = False

    @contextmanager
    def running(self, is_late: bool = False) -> Iterator[None]:
        recording = self

        class RecordOperators(TorchDispatchMode):
            def __torch_dispatch__(
                self, func: OpOverload, types: object, args: _Args = (), kwargs: _Kwargs | None = None
            ) -> object:
                result = func(*args, **(kwargs or {}))
                written = _on_meta(written_arguments(func, args, kwargs or {}))
                recording._add(func, args, kwargs or {}, written, result)
                return result

        class RecordLiterals(TorchFunctionMode):
            """``torch.tensor`` drops its data before any operation runs."""

            def __torch_function__(
                self, func: Callable[..., object], types: object, args: _Args = (), kwargs: _Kwargs | None = None
            ) -> object:
                result = func(*args, **(kwargs or {}))
                if func is torch.tensor and isinstance(result, Tensor) and result.is_meta and not _on_meta(args):
                    recording._add(func, args, {**(kwargs or {}), "device": result.device}, [], result)
                return result

        require("Recording how a model is built or converted")
        with RecordOperators(), RecordLiterals(), Patches() as patches, temporarily(self, "_is_late", is_late):
            for target in SKIP_META:
                patches.wrap(nn.init, target, self._skipped_init)
            yield

    def __reduce__(self) -> tuple[type["Recording"], tuple[()]]:
        if self._log:
            rank_zero_warn(
                "A spawned process cannot replay the constructor of a meta model, whose values then come from its `reset_parameters`."
                " Build the model in `configure_model`, or use `start_method='fork'`."
            )
        return Recording, ()

    def _skipped_init(self, original: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._add(original, (tensor, *args), kwargs, _on_meta(tensor), None)
        # Some versions of torch do run it on meta, and the replay would then draw from a generator twice.
        return tensor if tensor.is_meta else original(tensor, *args, **kwargs)

    def _add(
        self, function: Callable[..., object], args: _Args, kwargs: _Kwargs, written: list[Tensor], result: object
    ) -> None:
        if not (written or _on_meta(result)):
            return
        if _generators_in((args, kwargs)):
            args, kwargs = self._draw_now(function, args, kwargs, written)
        if written and self._is_late:
            self._late_writes.add(len(self._log))
        inputs = {storage_id(tensor) for tensor in _on_meta((args, kwargs))}
        created = [tensor for tensor in _on_meta(result) if storage_id(tensor) not in inputs]
        self._created.update(map(storage_id, created))
        for tensor in written + created:
            self._writers.setdefault(storage_id(tensor), []).append(len(self._log))
        # Aliases, because `.data = ...` may later point the tensors themselves at other storage.
        args, kwargs, created = tree_map_only(Tensor, _alias, (args, kwargs, created))
        self._log.append(_Operation(function, args, kwargs, created))

    def _draw_now(
        self, function: Callable[..., object], args: _Args, kwargs: _Kwargs, written: list[Tensor]
    ) -> tuple[_Args, _Kwargs]:
        """Advance the user's generator as a real tensor would. Returns the arguments with a copy from before that."""
        device = _generators_in((args, kwargs))[0].device

        def real(tensor: Tensor) -> Tensor:
            if not tensor.is_meta:
                return tensor
            value = None if any(tensor is each for each in written) else self.replay(tensor, device, 0)
            if value is None:
                return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device).fill_(1)
            return value

        with without_dispatch_modes(), torch.no_grad(), device:
            before = tree_map_only(torch.Generator, _copy_of, (args, kwargs))
            _call_on(device, function, *tree_map_only(Tensor, real, (args, kwargs)))
        return before

    @property
    def is_empty(self) -> bool:
        return not self._log

    def users_tensors(self, tensors: list[Tensor]) -> list[Tensor]:
        """Those that were made during the recording, without the aliases that the log keeps."""
        own = {id(leaf) for step in self._log for leaf in tree_leaves(step[1:])}
        return [tensor for tensor in _on_meta(tensors) if id(tensor) not in own and storage_id(tensor) in self._created]

    def was_written_late(self, tensor: Tensor) -> bool:
        """Whether the script has edited it after the block that built it."""
        return bool(self._late_writes and self._late_writes & self._history(tensor)[1])

    def has_generator(self) -> bool:
        return any(_generators_in(step[1:3]) for step in self._log)

    def has_written(self, storage: int) -> bool:
        return storage in self._writers

    def _history(self, tensor: Tensor) -> tuple[set[int], set[int]]:
        """The storages that the tensor's values come from, and the steps that wrote to them."""
        needed: set[int] = set()
        steps: set[int] = set()
        waiting = [storage_id(tensor)]
        while waiting:
            if (storage := waiting.pop()) not in needed:
                needed.add(storage)
                writers = self._writers.get(storage, [])
                steps.update(writers)
                waiting += [storage_id(t) for step in writers for t in _on_meta(self._log[step][1:3])]
        return needed, steps

    def took_real_values(self, tensor: Tensor) -> bool:
        """Whether a meta tensor was computed from real ones, as when a saved adapter is merged into it."""
        arguments = tree_leaves([self._log[step][1:3] for step in self._history(tensor)[1]])
        real = [each for each in arguments if isinstance(each, Tensor) and not each.is_meta]
        return any(each.numel() >= min(tensor.numel(), 2) for each in real)

    def replay(
        self, tensor: Tensor, device: torch.device, seed: int, given: dict[int, Tensor] | None = None
    ) -> Tensor | None:
        """The value that the tensor would have had off the meta device, or None if that is not known.

        ``given`` holds, by storage, the first values of tensors that are older than the recording.
        """
        given = given or {}
        needed, steps = self._history(tensor)
        if any(storage not in self._created and storage not in given for storage in needed):
            return None

        # A generator that the constructor passed works only on its own device.
        generators = _generators_in([self._log[step][1:3] for step in steps])
        target = device
        if generators:
            device = generators[0].device
        memory = {
            storage: given[storage].to(device, copy=True).detach().flatten() for storage in needed if storage in given
        }

        def real(meta: Tensor) -> Tensor:
            if not meta.is_meta:
                return meta.to(device)
            if storage_id(meta) not in memory:
                length = meta.untyped_storage().nbytes() // meta.itemsize
                memory[storage_id(meta)] = unset_like(meta.new_empty(length), device)
            return (
                memory[storage_id(meta)].view(meta.dtype).as_strided(meta.shape, meta.stride(), meta.storage_offset())
            )

        with torch.no_grad(), torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            for step in sorted(steps):
                function, args, kwargs, created = self._log[step]
                if "empty" in getattr(function, "__name__", ""):
                    continue
                args, kwargs = tree_map_only(Tensor, real, (args, kwargs))
                args, kwargs = tree_map_only(torch.Generator, _copy_of, (args, kwargs))
                # A seed for each operation, so that a copy replays to its original's values from this generator.
                _generator(device).manual_seed(seed + step)
                result = _call_on(device, function, args, kwargs)
                values = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
                for meta, value in zip(created, values, strict=False):
                    real(meta).copy_(value)
        value = real(tensor)
        return None if is_unset(value) else value.contiguous().to(target)


def _call_on(device: torch.device, function: Callable[..., object], args: _Args, kwargs: _Kwargs) -> object:
    return function(*args, **({**kwargs, "device": device} if "device" in kwargs else kwargs))


def _generators_in(tree: object) -> list[torch.Generator]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Generator)]


def _copy_of(generator: torch.Generator) -> torch.Generator:
    return torch.Generator(generator.device).set_state(generator.get_state())


def _alias(tensor: Tensor) -> Tensor:
    """Of a real tensor it takes a copy, since that may change before the replay."""
    if not tensor.is_meta and type(tensor) not in (Tensor, nn.Parameter):
        return tensor
    with without_dispatch_modes():
        return tensor.detach() if tensor.is_meta else tensor.detach().clone()


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    return torch.get_device_module(device).default_generators[index]

"""Going on with a recording after the block that has built a model, since scripts often initialize it only then.

A dispatch mode cannot outlast its block. So until set-up, each recorded meta tensor has a subclass, which turns the
recording on again for any function that it is given to.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights.init.recording import SKIP_META, Recording

# The recording that each watched tensor belongs to.
_recordings = WeakIdKeyDictionary()
# On the functions that skip a meta tensor, for as long as a parameter is watched.
_patches = Patches()


class _RecordedTensor(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _record(func, args, kwargs or {})


class _RecordedParameter(_RecordedTensor, nn.Parameter):
    pass


@contextmanager
def late_writes_paused(then_watch: Recording | None = None) -> Iterator[None]:
    """Inside the block, no tensor is watched. After it they are again, with those made during ``then_watch``."""
    _patches.close()
    try:
        with _as_they_were(list(_recordings)):
            yield
    finally:
        if then_watch is not None and not then_watch.is_empty:
            # Only the garbage collector knows them all, with those of a `deepcopy`.
            plain = [each for each in gc.get_objects() if type(each) in (Tensor, nn.Parameter)]
            for tensor in then_watch.users_tensors(plain):
                _watch(tensor, then_watch)
        if any(type(tensor) is _RecordedParameter for tensor in _recordings):
            for target in SKIP_META:
                _patches.wrap(nn.init, target, partial(_initialize, target.removeprefix("init.")))


def is_recorded(tensor: Tensor) -> bool:
    return isinstance(tensor, _RecordedTensor)


def _watch(tensor: Any, recording: Recording) -> None:
    if type(tensor) in (Tensor, nn.Parameter) and tensor.is_meta:
        _recordings[tensor] = recording
        tensor.__class__ = _RecordedParameter if type(tensor) is nn.Parameter else _RecordedTensor


@contextmanager
def _as_they_were(tensors: list[Any]) -> Iterator[list[Recording]]:
    """Yields their recordings. One that has none, since it was made by ``type(param)(...)``, stays plain afterwards."""
    known = [(tensor, _recordings.pop(tensor)) for tensor in tensors if tensor in _recordings]
    for tensor in tensors:
        if issubclass(type(tensor), _RecordedTensor):
            # `nn.Parameter(watched)` gives a tensor of the same class, with a flag.
            is_parameter = vars(tensor).pop("_is_param", isinstance(tensor, _RecordedParameter))
            tensor.__class__ = nn.Parameter if is_parameter else Tensor
    try:
        yield [recording for _, recording in known]
    finally:
        for tensor, recording in known:
            _watch(tensor, recording)


def _record(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    with _as_they_were(
        [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _RecordedTensor)]
    ) as recordings:
        if not recordings:
            return function(*args, **kwargs)
        with recordings[0].running(is_late=True):
            result = function(*args, **kwargs)
    for leaf in tree_leaves(result):
        _watch(leaf, recordings[0])
    return result


def _initialize(name: str, original: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(tensor, _RecordedTensor):
        return original(tensor, *args, **kwargs)
    # By then, the recording has put a function of its own under that name.
    return _record(lambda *given: getattr(nn.init, name)(*given, **kwargs), (tensor, *args), {})

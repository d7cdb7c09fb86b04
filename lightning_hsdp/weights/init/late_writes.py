"""Going on with a recording after the block that has built a model, since scripts often initialize it only then.

A dispatch mode cannot outlast its block. So until set-up, each recorded meta tensor has a subclass, which turns the
recording on again for any function that it is given to.
"""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_hsdp import runtime
from lightning_hsdp._torch.tensors import set_type, tree_leaves
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights.init.recording import SKIP_META, Recording

T = TypeVar("T")


@runtime.shared
def _recorded_tensors(patches: Patches) -> WeakIdKeyDictionary:
    """Each recorded tensor's `_Membership`. It is not an attribute, which a parameter's pickle would take along."""
    return WeakIdKeyDictionary()


@runtime.shared
def _record_skipped_inits(patches: Patches) -> None:
    for target in SKIP_META:
        patches.wrap(nn.init, target, partial(_initialize, target.removeprefix("init.")))


@dataclass
class _Membership:
    """A tensor's recording. Its leases end when the tensor is collected, or is no longer recorded."""

    recording: Recording
    table: runtime.Lease[WeakIdKeyDictionary]
    # Only a parameter has this one.
    skipped_inits: runtime.Lease[None] | None


class _RecordedTensor(Tensor):
    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        return _record(func, args, kwargs or {})


class _RecordedParameter(_RecordedTensor, nn.Parameter):
    pass


@contextmanager
def late_writes_paused(then_record: Recording | None = None) -> Iterator[None]:
    """Inside the block, all tensors are plain. After it they are recorded again, with those that ``then_record`` made."""
    try:
        with _as_plain_tensors(list(_recorded_tensors.current or ())):
            yield
    finally:
        if then_record is not None and not then_record.is_empty:
            # Only the garbage collector knows them all, with those of a `deepcopy`.
            plain = [each for each in gc.get_objects() if type(each) in (Tensor, nn.Parameter)]
            for tensor in then_record.users_tensors(plain):
                _keep_recording(tensor, then_record)


def is_recorded(tensor: Tensor | None) -> bool:
    return isinstance(tensor, _RecordedTensor)


def _keep_recording(tensor: Tensor, recording: Recording) -> None:
    if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_meta:
        return
    is_parameter = type(tensor) is nn.Parameter
    table = _recorded_tensors.lease()
    table.state[tensor] = _Membership(recording, table, _record_skipped_inits.lease() if is_parameter else None)
    set_type(tensor, _RecordedParameter if is_parameter else _RecordedTensor)


@contextmanager
def _as_plain_tensors(tensors: Sequence[Tensor]) -> Iterator[list[Recording]]:
    """Yields their recordings. One that has none, since it was made by ``type(param)(...)``, stays plain afterwards."""
    table = _recorded_tensors.current
    known = [(tensor, table.pop(tensor)) for tensor in tensors if table is not None and tensor in table]
    for tensor in tensors:
        if issubclass(type(tensor), _RecordedTensor):
            # `nn.Parameter(recorded)` gives a tensor of the same class, with a flag.
            is_parameter = vars(tensor).pop("_is_param", isinstance(tensor, _RecordedParameter))
            set_type(tensor, nn.Parameter if is_parameter else Tensor)
    try:
        yield [membership.recording for _, membership in known]
    finally:
        for tensor, membership in known:
            _keep_recording(tensor, membership.recording)


def _record(function: Callable[..., T], args: Sequence[object], kwargs: Mapping[str, object]) -> T:
    recorded = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _RecordedTensor)]
    with _as_plain_tensors(recorded) as recordings:
        if not recordings:
            return function(*args, **kwargs)
        with recordings[0].running(is_late=True):
            result = function(*args, **kwargs)
    for leaf in tree_leaves(result):
        _keep_recording(leaf, recordings[0])
    return result


def _initialize(name: str, original: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(tensor, _RecordedTensor):
        return original(tensor, *args, **kwargs)
    # By then, the recording has put a function of its own under that name.
    return _record(lambda *given: getattr(nn.init, name)(*given, **kwargs), (tensor, *args), {})

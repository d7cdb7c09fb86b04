"""Comparing our overrides with the methods of FSDP2 that they replace."""

import inspect
from collections.abc import Callable

from lightning_hsdp._torch.fsdp2.group import HSDPParamGroup
from lightning_hsdp._torch.fsdp2.parameter import HSDPParam
from lightning_hsdp._torch.fsdp2.state import HSDPState


def changed_signatures() -> list[str]:
    """The methods whose arguments are no longer those of the override. One that takes ``**kwargs`` passes any on."""
    changed = []
    for cls in (HSDPState, HSDPParamGroup, HSDPParam):
        (base,) = cls.__bases__
        for name, ours in vars(cls).items():
            theirs = getattr(base, name, None)
            if inspect.isfunction(ours) and inspect.isfunction(theirs) and not _takes_same_arguments(ours, theirs):
                changed.append(f"`{base.__name__}.{name}`")
    return changed


def _takes_same_arguments(ours: Callable[..., object], theirs: Callable[..., object]) -> bool:
    own = inspect.signature(ours).parameters
    takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in own.values())
    return takes_any or list(own) == list(inspect.signature(theirs).parameters)

"""The spellings that users write, turned into plain typed values."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from enum import Enum

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, MixedPrecision, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.fsdp.wrap import CustomPolicy, ModuleWrapPolicy
from torch.distributed.tensor.parallel import ParallelStyle

from lightning_hsdp.support.messages import rank_zero_warn

Policy = (
    int
    | str
    | list[str]
    | type[nn.Module]
    | set[type[nn.Module]]
    | Sequence[type[nn.Module]]
    | ModuleWrapPolicy
    | CustomPolicy
    | Callable[..., bool]
    | None
)
TensorPlan = str | dict[str, str | ParallelStyle]

DEFAULT_TIMEOUT = timedelta(minutes=30)
SHARDING = {1: "FULL_SHARD", 2: "SHARD_GRAD_OP", 3: "NO_SHARD", 4: "HYBRID_SHARD", 5: "HYBRID_SHARD_ZERO2"}
PREFETCH = {1: "BACKWARD_PRE", 2: "BACKWARD_POST", 3: "NO_PREFETCH"}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
HALF = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Dtypes:
    """What weights are gathered in, gradients are reduced in, and so on. None follows the weights' own dtype.

    Without a ``param``, `sharding/half.py` chooses the weights that are gathered in the dtype of ``autocast``.
    """

    param: torch.dtype | None = None
    reduce: torch.dtype | None = None
    output: torch.dtype | None = None
    stored: torch.dtype | None = None
    autocast: torch.dtype | None = None

    @property
    def compute(self) -> torch.dtype:
        """The dtype of a forward's matrix products."""
        half = self.param if self.param in HALF else self.autocast
        return half or self.param or self.stored or torch.float32

    def reduce_for(self, stored: torch.dtype) -> torch.dtype:
        return self.reduce or torch.promote_types(stored, torch.float32)


_PRECISIONS = {
    "32-true": Dtypes(),
    "64-true": Dtypes(reduce=torch.float64, stored=torch.float64),
    "bf16-true": Dtypes(reduce=torch.bfloat16, stored=torch.bfloat16),
    "16-true": Dtypes(reduce=torch.float16, stored=torch.float16),
    "bf16-mixed": Dtypes(reduce=torch.float32, autocast=torch.bfloat16),
    "16-mixed": Dtypes(reduce=torch.float32, autocast=torch.float16),
}


def dtypes_for(precision: str, given: Dtypes | None = None) -> Dtypes:
    """What Lightning's ``precision`` implies, apart from what was ``given`` as ``mixed_precision``."""
    implied = _PRECISIONS.get(precision)
    if implied is None:
        raise ValueError(f"`precision` must be one of {', '.join(_PRECISIONS)}, but is {precision!r}.")
    return replace(given, stored=implied.stored, autocast=implied.autocast) if given else implied


def _spelling(value: object) -> str:
    return str(value.name if isinstance(value, Enum) else value).strip().lstrip("_").upper()


def choice(argument: str, value: object, names: Mapping[int, str]) -> str:
    """One of ``names``, from a name in any case, an enum member or a number."""
    text = _spelling(value)
    name = names.get(int(text)) if text.isdecimal() else text
    if name not in names.values():
        valid = ", ".join(f"{name} ({number})" for number, name in names.items())
        raise ValueError(f"`{argument}` must be one of {valid}, but is {value!r}.")
    return str(name)


def sharding_strategy(value: object) -> str:
    return choice("sharding_strategy", value, SHARDING)


def start_method(value: object) -> str:
    if not isinstance(value, str) or value not in ("popen", "fork", "spawn", "forkserver"):
        raise ValueError(f"`start_method` must be 'popen', 'fork', 'spawn' or 'forkserver', but is {value!r}.")
    return value


def unshard_after_run(value: object) -> bool | str:
    if isinstance(value, bool):
        return value
    if value != "auto":
        raise ValueError(f"`unshard_after_run` must be 'auto', True or False, but is {value!r}.")
    return "auto"


def optimizer_layout(value: object) -> str:
    if not isinstance(value, str) or value not in ("auto", "shards", "owners", "whole"):
        raise ValueError(f"`optimizer_layout` must be 'auto', 'shards', 'owners' or 'whole', but is {value!r}.")
    return value


def tensor_plan(value: object, size: int) -> TensorPlan | None:
    """None without a tensor axis. The names of styles are checked by `parallel/tensor/`, which has them."""
    if value == "auto":
        return None if size == 1 else "auto"
    if not isinstance(value, Mapping) or not value or not all(_is_plan_entry(*entry) for entry in value.items()):
        raise ValueError(
            f"`tensor_parallel_plan` must be 'auto', or a mapping from patterns of module names to the names of styles or to torch's styles, but is {value!r}."
        )
    if size == 1:
        rank_zero_warn("`tensor_parallel_plan` has no effect, since `tensor_parallel_size` is 1.")
        return None
    return dict(value)


def _is_plan_entry(pattern: object, style: object) -> bool:
    return isinstance(pattern, str) and isinstance(style, str | ParallelStyle)


def backward_prefetch(value: object) -> bool:
    name = "NO_PREFETCH" if value is None else choice("backward_prefetch", value, PREFETCH)
    if name == "BACKWARD_POST":
        rank_zero_warn(
            "`backward_prefetch='BACKWARD_POST'` has no FSDP2 form, so backward runs without prefetch."
            " Use 'BACKWARD_PRE' for speed, or 'NO_PREFETCH' to silence this."
        )
    return name == "BACKWARD_PRE"


def state_dict_type(value: object) -> str:
    text = _spelling(value).removesuffix("_STATE_DICT")
    if text not in ("FULL", "1", "SHARDED", "3"):
        raise ValueError(f"`state_dict_type` must be 'full' (1) or 'sharded' (3), but is {value!r}.")
    return "full" if text in ("FULL", "1") else "sharded"


def flag(argument: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"`{argument}` must be True or False, but is {value!r}.")
    return value


def count(argument: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"`{argument}` must be a whole number of at least 1, but is {value!r}. Use 1 or more.")
    return value


def cpu_offload(value: object) -> bool:
    if isinstance(value, CPUOffload):
        return bool(value.offload_params)
    if isinstance(value, OffloadPolicy):
        return isinstance(value, CPUOffloadPolicy)
    if value is None:
        return False
    return flag("cpu_offload", value)


def pattern(argument: str, value: str) -> str:
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f"`{argument}` must be a regular expression, but {value!r} is not: {error}.") from None
    return value


def pretrained(value: object) -> dict[str, str] | None:
    """Sources by the name of the submodule that they are for."""
    sources = {"": value} if isinstance(value, str | os.PathLike) else value
    if sources is None:
        return None
    if not isinstance(sources, Mapping) or not all(isinstance(s, str | os.PathLike) for s in sources.values()):
        raise ValueError(
            f"`pretrained` must be a path or model name, or a mapping from submodules to those, but is {value!r}."
        )
    return {name: os.fspath(source) for name, source in sources.items()}


def duration(argument: str, value: object) -> timedelta | None:
    result = value
    if isinstance(value, int | float) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):  # NaN and infinity.
            result = timedelta(seconds=value)
    if result is not None and not (isinstance(result, timedelta) and result > timedelta(0)):
        raise ValueError(f"`{argument}` must be a positive timedelta or number of seconds, but is {value!r}.")
    return result


def dtype(argument: str, value: object) -> torch.dtype | None:
    if value is None:
        return None
    name = str(value).strip().lower().removeprefix("torch.")
    name = _DTYPES.get(name, name)
    if name not in _DTYPES.values():
        raise ValueError(f"`{argument}` must be one of {', '.join(_DTYPES.values())}, but is {value!r}.")
    return getattr(torch, name)


def mixed_precision(value: object) -> Dtypes | None:
    if value is None:
        return None
    keys = ("param_dtype", "reduce_dtype", "output_dtype", "buffer_dtype")
    if getattr(value, "keep_low_precision_grads", False):
        rank_zero_warn(
            "`mixed_precision.keep_low_precision_grads` has no FSDP2 form: gradients have their weights' dtype."
        )
    if isinstance(value, MixedPrecision | MixedPrecisionPolicy):
        value = {key: getattr(value, key, None) for key in keys}
    if not isinstance(value, Mapping) or not set(value) <= set(keys):
        raise ValueError(
            f"`mixed_precision` must be torch's MixedPrecision or MixedPrecisionPolicy, or a mapping with keys among {', '.join(keys)}, but is {value!r}."
        )
    param, reduce, output, buffer = (dtype(f"mixed_precision.{key}", value.get(key)) for key in keys)
    if buffer not in (None, torch.float32):
        rank_zero_warn("`mixed_precision.buffer_dtype` has no FSDP2 form, so buffers keep their own dtype.")
    # Both of torch's classes document that gradients are reduced in `param_dtype` unless told otherwise.
    return Dtypes(param, reduce or param, output)


def policy(argument: str, value: object) -> Policy:
    """None, "auto", a parameter count, a torch policy, or a list of classes and class names."""
    if isinstance(value, str):
        text = value.strip()
        if text.lower() == "auto":
            return "auto"
        value = int(text) if text.lstrip("-").isdecimal() else [name.strip() for name in text.split(",")]
    if isinstance(value, type):
        value = [value]
    if isinstance(value, int) and not isinstance(value, bool):
        return count(argument, value)
    if isinstance(value, list | tuple | set | frozenset):
        if value and all(_names_a_class(item) for item in value):
            return sorted(value, key=str)
    elif value is None or isinstance(value, CustomPolicy) or (callable(value) and not isinstance(value, nn.Module)):
        return value
    raise ValueError(
        f"`{argument}` must be 'auto', None, module classes or their names, a minimum parameter count or a torch FSDP policy, but is {value!r}."
    )


def _names_a_class(item: object) -> bool:
    return bool(item) if isinstance(item, str) else isinstance(item, type) and issubclass(item, nn.Module)

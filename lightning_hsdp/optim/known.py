"""The optimizers that get a fast layout. `python -m benchmarks.optimizers` and the tests check each row."""

import functools
import inspect
from typing import NamedTuple

from torch.optim import Optimizer


class KnownOptimizer(NamedTuple):
    """An exact class that treats each parameter by itself, and keeps nothing but counters for all of them."""

    layout: str
    # The arguments that may differ from their defaults, beside `USUAL_OPTIONS`. None allows all.
    options: str | None = ""
    # Whether its step may change a gradient, which an owner must then send back.
    edits_gradients: bool = True

    def covers(self, optimizer: Optimizer) -> bool:
        """Whether its options, as they are now, have been tested."""
        if self.options is None:
            return True
        cls: type = type(optimizer)
        for name, default in _untested_defaults(cls, self.options).items():
            values = [group.get(name, getattr(optimizer, name, default)) for group in optimizer.param_groups]
            if any(type(value) is not type(default) or value != default for value in values):
                return False
        # Bitsandbytes finds a parameter's own options by its place in the groups, which differs on an owner.
        overrides = getattr(optimizer, "mng", None)
        return not (overrides and (overrides.index2config or overrides.module_weight_config_triple))


USUAL_OPTIONS = "lr betas eps momentum nesterov weight_decay weight_decouple maximize"
_TORCH = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD"
_TORCHAO = "Adam4bit Adam8bit AdamFp8 AdamW4bit AdamW8bit AdamWFp8"
_BITSANDBYTES = "Adam8bit AdamW8bit PagedAdam8bit PagedAdamW8bit"

# By package and class.
TABLE = {
    **{("torch", name): KnownOptimizer("shards", None) for name in _TORCH.split()},
    **{
        ("torchao", name): KnownOptimizer("shards", "amsgrad block_size bf16_stochastic_round")
        for name in _TORCHAO.split()
    },
    **{
        ("bitsandbytes", name): KnownOptimizer("owners", "args min_8bit_size is_paged", False)
        for name in _BITSANDBYTES.split()
    },
    ("torch", "Adafactor"): KnownOptimizer("owners", None, edits_gradients=False),
    ("torch", "Muon"): KnownOptimizer("owners", None, edits_gradients=False),
    ("transformers", "Adafactor"): KnownOptimizer(
        "owners", "clip_threshold decay_rate beta1 scale_parameter relative_step warmup_init", edits_gradients=False
    ),
    ("timm", "Muon"): KnownOptimizer(
        "owners", "ns_steps ns_coefficients adjust_lr_fn conv_mode fallback_lr_scale algo"
    ),
    ("pytorch_optimizer", "CAME"): KnownOptimizer("owners", "clip_threshold ams_bound eps1 eps2"),
    ("pytorch_optimizer", "Lamb"): KnownOptimizer("owners", "rectify grad_averaging adam"),
    ("pytorch_optimizer", "LARS"): KnownOptimizer("owners", "dampening trust_coefficient"),
    ("pytorch_optimizer", "Muon"): KnownOptimizer("owners", "ns_steps ns_coeffs use_adjusted_lr"),
    ("pytorch_optimizer", "Shampoo"): KnownOptimizer("owners", "preconditioning_compute_steps matrix_eps"),
    ("pytorch_optimizer", "SOAP"): KnownOptimizer(
        "owners", "shampoo_beta precondition_frequency max_precondition_dim merge_dims precondition_1d"
    ),
}
# Their compiled kernels take pointers where Python cannot see it, so all their classes and subclasses get "whole".
_WITH_KERNELS = {"apex", "deepspeed", "transformer_engine"}


def name_of(cls: type) -> tuple[str, str]:
    return cls.__module__.partition(".")[0], cls.__qualname__


def look_up(optimizer: Optimizer) -> KnownOptimizer | None:
    known = TABLE.get(name_of(type(optimizer)))
    return known if known and _has_its_own_methods(optimizer) and known.covers(optimizer) else None


def is_lbfgs(optimizer: Optimizer) -> bool:
    return ("torch", "LBFGS") in map(name_of, type(optimizer).__mro__)


def layout_for(optimizer: Optimizer) -> str:
    """The layout that "auto" stands for."""
    if known := look_up(optimizer):
        return known.layout
    has_kernels = any(name_of(cls)[0] in _WITH_KERNELS for cls in type(optimizer).__mro__)
    return "whole" if has_kernels or is_lbfgs(optimizer) else "on demand"


@functools.cache
def _untested_defaults(cls: type, options: str) -> dict[str, object]:
    """The arguments that must keep their defaults, with those defaults."""
    free = f"{USUAL_OPTIONS} {options}".split()
    arguments = inspect.signature(cls).parameters.values()
    return {each.name: each.default for each in arguments if each.name not in free and each.default is not each.empty}


def _has_its_own_methods(optimizer: Optimizer) -> bool:
    """Whether no method of a step has been replaced or wrapped by code from another package.

    Torch wraps some, for hooks, schedulers and the compiler, and so do we. ``zero_grad`` is no part of a step.
    """
    trusted = {name_of(type(optimizer))[0], "torch", "lightning_hsdp"}
    replaced = [name for name in vars(optimizer) if inspect.isroutine(getattr(type(optimizer), name, None))]
    for name in {"step", *replaced} - {"zero_grad"}:
        method = getattr(optimizer, name)
        while method is not None:
            method = getattr(method, "__func__", method)
            if getattr(method, "__globals__", {}).get("__name__", "").partition(".")[0] not in trusted:
                return False
            method = getattr(method, "__wrapped__", None)
    return True

"""Matching the options that name parts of a model to each of the models that a script sets up."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import nn

from lightning_hsdp.config.options import Policy, TensorPlan
from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.parallel import check_plan, is_split_by_hand
from lightning_hsdp.sharding.units import ignored_slots, select
from lightning_hsdp.weights import huggingface
from lightning_hsdp.weights.init.pretrained import pretrained_target
from lightning_hsdp.weights.slots import slots_of


class OptionMatcher:
    """Gives each model those parts of the options that it has a match for.

    A class, pattern or submodule need be in only one of the models. One that is in none is refused in `check`.
    """

    def __init__(self) -> None:
        # For each thing that an option names: None once a model has had it, and until then the error.
        self._unmatched: dict[tuple[str, object], ValueError | None] = {}

    def _matches(self, argument: str, item: object, find: Callable[[], object]) -> bool:
        """``find`` raises a ``ValueError`` if the model has no match for ``item``."""
        key = argument, item if isinstance(item, str) else id(item)
        try:
            find()
        except ValueError as error:
            self._unmatched.setdefault(key, error.with_traceback(None))
            return False
        self._unmatched[key] = None
        return True

    def _policy(self, argument: str, policy: Policy, module: nn.Module) -> Policy:
        def matches(item: object, as_policy: Policy) -> bool:
            return self._matches(argument, item, partial(select, argument, as_policy, module))

        if isinstance(policy, list):
            return [item for item in policy if matches(item, [item])] or None
        return policy if matches(policy, policy) else None

    def _tensor_plan(self, plan: TensorPlan | None, module: nn.Module) -> TensorPlan | None:
        """An empty one leaves a model as it is, or as it has been split by hand."""
        if plan is None:
            return None
        argument = "tensor_parallel_plan"
        if isinstance(plan, dict):
            return {k: v for k, v in plan.items() if self._matches(argument, k, partial(check_plan, module, {k: v}))}
        find = (lambda: None) if is_split_by_hand(module) else partial(check_plan, module, "auto")
        return plan if self._matches(argument, plan, find) else {}

    def options_for(self, module: nn.Module, options: ShardingOptions) -> ShardingOptions:
        slots = slots_of(module)
        return replace(
            options,
            wrap_policy=self._policy("auto_wrap_policy", options.wrap_policy, module),
            checkpointing_policy=self._policy("activation_checkpointing_policy", options.checkpointing_policy, module),
            tensor_plan=self._tensor_plan(options.tensor_plan, module),
            ignored=[
                item
                for item in options.ignored or ()
                if self._matches("ignored_modules", item, partial(ignored_slots, [item], module, slots))
            ],
        )

    def pretrained_for(self, module: nn.Module, sources: dict[str, str] | None, is_first: bool) -> dict[str, str]:
        """A source without a name is for the first model, and for later transformers models on the meta device."""
        models = huggingface.outermost(module, huggingface.is_model).values()
        wants_it = is_first or any(param.is_meta for model in models for param in model.parameters())
        chosen = {}
        for name, source in (sources or {}).items():
            find = partial(pretrained_target, module, name)
            applies = self._matches("pretrained", name, find) if name else wants_it
            if applies:
                chosen[name] = source
        return chosen

    def check(self) -> None:
        """Before a forward, by when all models have been set up."""
        for error in self._unmatched.values():
            if error is not None:
                raise error

"""Where a transformers model computes on plain slices, which takes less of the host's time than split tensors.

A region is a module that holds "colwise" layers and their "rowwise" one, such as an attention or an MLP. Its slices are
plain only inside its own ``forward``, and only while all the code there is what the sweep of its family has run.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lightning_hsdp._torch.autograd import next_number, recomputes_for_a_node_before
from lightning_hsdp._torch.modules import has_global_hooks, hook_ids
from lightning_hsdp._torch.tensors import function_modes
from lightning_hsdp.parallel.tensor.layers import Forward, Layer
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights import huggingface
from lightning_hsdp.weights.huggingface import adapters, families
from lightning_hsdp.weights.slots import walk


class Region:
    """One attention or MLP, inside its ``block`` and its transformers ``model``."""

    def __init__(self, module: nn.Module, block: nn.Module, model: nn.Module) -> None:
        self.module = module
        self._block = block
        self._model = model
        # Whether this rank's tensor group has not yet found anything of the user's in it.
        self.is_trusted = not any("forward" in vars(each) for each in module.modules())
        # Whether its `forward` is running, on plain slices.
        self.is_open = False
        # The number of autograd's first node since it has changed to split tensors.
        self._split_from = 0
        self._users_hooks = self._hooks()
        self._forwards: dict[nn.Module, object] = {}
        self._own_hooks: set[int] = set()

    def _hooks(self) -> set[int]:
        return {key for module in self.module.modules() for key in hook_ids(module)}

    def note_own_changes(self) -> None:
        """Once the model is sharded. All hooks and forwards that have come since its plan was read are ours."""
        self._own_hooks = self._hooks() - self._users_hooks
        self._forwards = {module: vars(module).get("forward") for module in self.module.modules()}

    def distrust(self) -> None:
        if self.is_trusted:
            self._split_from = next_number()
        self.is_trusted = False

    def runs_on_plain_slices(self) -> bool:
        """A recomputation does what its forward has done, also if the region has changed since."""
        return self.is_trusted or recomputes_for_a_node_before(self._split_from)

    def is_untouched(self) -> bool:
        if has_global_hooks() or not families.is_shown(self._model, self._block):
            return False
        if families.has_dropout(self.module):
            return False
        if any(not type(mode).__module__.startswith(("torch.", "lightning")) for mode in function_modes()):
            return False
        are_parts_known = all(
            families.is_known_part(module, self.module)
            and vars(module).get("forward") is self._forwards.get(module)
            and self._own_hooks.issuperset(hook_ids(module))
            for module in self.module.modules()
        )
        return are_parts_known and families.calls_only_its_own_functions(self._model, self.module)


def find_regions(root: nn.Module, layers: list[Layer], size: int) -> list[Region]:
    """For a model's own plan. Each layer inside a region gets to know it."""
    paths = {path[-1]: path for _, path in walk(root)}
    regions: dict[nn.Module, Region] = {}
    for layer in layers:
        if layer.takes_whole:
            continue
        *above, module = (each for each in paths[layer.module][:-1] if not _is_adapter(each))
        if models := list(filter(huggingface.is_model, above)):
            regions.setdefault(module, Region(module, above[-1], models[-1]))
    for layer in layers:
        layer.region = next((regions[each] for each in reversed(paths[layer.module]) if each in regions), None)
        # Plain slices do not tell the whole tensor's length unless they are equal.
        if layer.region and not layer.takes_whole and layer.slices["weight"].length % size:
            layer.region.is_trusted = False
    return list(regions.values())


def _is_adapter(module: nn.Module) -> bool:
    return adapters.is_from_peft(module) or isinstance(module, nn.ModuleDict)


def install(regions: list[Region], agree: Callable[[bool], bool], patches: Patches) -> None:
    """``agree`` tells whether any rank has a doubt. The first region asks for all, since later ones may share its keys."""
    for region in regions:
        checked = regions if region is regions[0] else [region]
        patches.replace(region.module, "Module.forward", _forward_of(region, checked, agree, region.module.forward))


def _forward_of(region: Region, checked: list[Region], agree: Callable[[bool], bool], original: Forward) -> Forward:
    def has_doubts() -> bool:
        return not all(each.is_untouched() for each in checked if each.is_trusted)

    has_doubts_when_compiled = torch.compiler.assume_constant_result(lambda: not region.is_untouched())

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            is_plain = region.is_trusted and not has_doubts_when_compiled() and families.has_usual_inputs(kwargs)
        else:
            if region.is_trusted and agree(has_doubts() or not families.has_usual_inputs(kwargs)):
                for each in checked:
                    each.distrust()
            is_plain = region.runs_on_plain_slices()
        region.is_open = is_plain
        try:
            return original(*args, **kwargs)
        finally:
            region.is_open = False

    return forward

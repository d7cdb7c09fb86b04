"""Pointing optimizers at shards. Under Fabric, one is often made before its model is set up."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.checkpoint.optimizers import laid_out
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.optimizers import parameters


class Successors:
    """Knows the shard that took the place of each parameter."""

    def __init__(self) -> None:
        self._shards = WeakIdKeyDictionary()

    @contextmanager
    def noting(self, module: nn.Module) -> Iterator[None]:
        """Around the sharding of a module."""
        before = list(module.named_parameters(remove_duplicate=False))
        yield
        after = dict(module.named_parameters(remove_duplicate=False))
        for name, param in reversed(before):
            if after.get(name, param) is not param:
                self._shards[param] = after[name]

    def __contains__(self, param: Tensor) -> bool:
        return param in self._shards

    def is_outdated(self, optimizer: Optimizer) -> bool:
        return any(param in self._shards for param in parameters(optimizer))

    def put_in(self, optimizer: Optimizer, models: Iterable[ShardedModel]) -> None:
        """Also in place of the gathered copies that ``parameters()`` gives between a forward and its backward."""
        by_copy = {key: shard for model in models for key, shard in model.shards_by_copy().items()}
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                new = group["params"][index] = by_copy.get(id(old), self._shards.get(old, old))
                if new is not old and old in optimizer.state:
                    if any(getattr(leaf, "is_meta", False) for leaf in tree_leaves(optimizer.state[old])):
                        raise ValueError(
                            f"{type(optimizer).__name__} has made its state on the meta device. Make it after `fabric.setup_module`."
                        )
                    optimizer.state[new] = laid_out(optimizer.state.pop(old), new, set())


def accept_whole_state(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """A hook for ``optimizer.load_state_dict``, which may be given what ``fabric.load`` has returned."""
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    params = dict(zip(indices, parameters(optimizer), strict=False))
    state = {key: laid_out(each, params[key], set()) if key in params else each for key, each in saved["state"].items()}
    return {**saved, "state": state}

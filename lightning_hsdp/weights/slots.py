"""Each tensor of a model, with every place that holds it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from lightning_hsdp._torch.modules import own_buffers, own_modules, own_parameters

# Set on a sharded root module, to its `ShardedModel`.
MODEL = "_hsdp_model"
# Set on each parameter that another has taken the place of, to the parameter's name.
REPLACED = "_hsdp_replaced"
# Set on a sharded tensor: what the engine knows of it, and its gradient hooks.
RECORD = "_hsdp_values"
HOOKS = "_hsdp_hooks"
# Set on a shard whose parameter had a class of the user's, to that class.
CLASS = "_hsdp_class"

# The modules from the root down to one.
ModulePath = tuple[nn.Module, ...]


@dataclass(eq=False)
class Slot:
    """A parameter or buffer. A tied one has several holders, and stays tied when it is replaced."""

    is_parameter: bool
    names: list[str] = field(default_factory=list)
    holders: list[tuple[nn.Module, str]] = field(default_factory=list)
    # For each holder, the modules from the root down to it.
    paths: list[ModulePath] = field(default_factory=list)
    # All of the model's slots, by the identity of the tensor that each was last given.
    _by_tensor: dict[int, "Slot"] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def module(self) -> nn.Module:
        return self.holders[0][0]

    @property
    def tensor(self) -> Tensor:
        return self._table(self.module)[self.holders[0][1]]

    def put(self, tensor: Tensor) -> None:
        """Install a tensor. A plain one becomes a parameter like the one that it replaces."""
        if self.is_parameter and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, self.tensor.requires_grad)
        self._by_tensor.pop(id(self.tensor), None)
        self._by_tensor[id(tensor)] = self
        for module, attribute in self.holders:
            self._table(module)[attribute] = tensor
            if isinstance(module, nn.RNNBase):  # Its `__setattr__` keeps a second list of the weights.
                setattr(module, attribute, tensor)

    def in_same_model(self, tensor: Tensor) -> "Slot | None":
        """The slot that holds a tensor, among those that were found together with this one."""
        slot = self._by_tensor.get(id(tensor))
        return slot if slot is not None and slot.tensor is tensor else None

    def _table(self, module: nn.Module) -> dict[str, Tensor]:
        return own_parameters(module) if self.is_parameter else own_buffers(module)


def walk(module: nn.Module, prefix: str = "", above: ModulePath = ()) -> Iterator[tuple[str, ModulePath]]:
    """Every route from the root to a module, as its key prefix and the modules on the way."""
    path = (*above, module)
    yield prefix, path
    for name, child in own_modules(module).items():
        if child is not None and all(child is not each for each in path):  # A metric equals anything.
            yield from walk(child, f"{prefix}{name}.", path)


def slots_of(root: nn.Module) -> list[Slot]:
    found: dict[int, Slot] = {}
    for prefix, path in walk(root):
        module = path[-1]
        for is_parameter, table in ((True, own_parameters(module)), (False, own_buffers(module))):
            for attribute, tensor in table.items():
                if tensor is not None:
                    slot = found.setdefault(id(tensor), Slot(is_parameter, _by_tensor=found))
                    slot.names.append(prefix + attribute)
                    slot.holders.append((module, attribute))
                    slot.paths.append(path)
    return list(found.values())


def plain_name(name: str) -> str:
    """A name without the parts that ``torch.compile`` and torch's checkpoint wrapper add."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def tensors_within(value: object, seen: set[int]) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif id(value) not in seen and not isinstance(value, nn.Module | type):
        seen.add(id(value))
        members = list(getattr(value, "__dict__", {}).values())
        members += [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
        if isinstance(value, Mapping | list | tuple | set):
            members += value.values() if isinstance(value, Mapping) else value
        for member in members:
            yield from tensors_within(member, seen)


def children_first(root: nn.Module) -> list[nn.Module]:
    order: dict[nn.Module, None] = {}

    def visit(module: nn.Module) -> None:
        for child in module.children():
            if child not in order:
                visit(child)
        order[module] = None

    visit(root)
    return list(order)

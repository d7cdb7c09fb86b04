"""Reaching the local shard of a ``DTensor``, and handling operators on one ourselves."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_hsdp import runtime
from lightning_hsdp._torch.names import require
from lightning_hsdp._torch.tensors import OpOverload, tree_map_only
from lightning_hsdp.support.patches import Patches

__all__ = ["DTensorSpec"]

T = TypeVar("T")
OperatorHandler = Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], object]

_local_shard_slot: Any = vars(DTensor)["_local_tensor"]
# The keys of a `Slotless` tensor's ``__dict__``. Its gathered copy shares that dict, and must not look like a DTensor.
LOCAL_SHARD = "_hsdp_part"
SPEC = "_hsdp_spec"


def _stored_as(key: str) -> property:
    def get(tensor: Tensor) -> Any:
        try:
            return tensor.__dict__[key]
        except KeyError:
            raise AttributeError(key) from None

    return property(get, lambda tensor, value: tensor.__dict__.__setitem__(key, value))


class Slotless(Tensor):
    """A ``DTensor`` in all but its slots, which lets a parameter turn into one. `identity.py` makes its subclasses."""

    _local_tensor = _stored_as(LOCAL_SHARD)
    _spec = _stored_as(SPEC)


def hide_dtensor_slots(cls: type[T]) -> type[T]:
    """Decorates a class that has ``DTensor``'s slots, but must not look like one."""

    def refuse(_: Tensor) -> NoReturn:
        raise AttributeError("This tensor is no DTensor here.")

    for name in DTensor.__slots__:
        setattr(cls, name, property(refuse))
    return cls


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a tensor, outside autograd and without the cost of ``to_local``."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def local_and_spec(tensor: DTensor) -> tuple[Tensor, DTensorSpec]:
    """The arguments for `from_local_and_spec`. `watch_local_shards` does not see this access."""
    local_shard = vars(tensor)[LOCAL_SHARD] if issubclass(type(tensor), Slotless) else _local_shard_slot.__get__(tensor)
    return local_shard, tensor._spec


def from_local_and_spec(local_shard: Tensor, spec: DTensorSpec, cls: type[DTensor] = DTensor) -> DTensor:
    """A tensor with the spec of another, and with the dtype of the local shard."""
    assert spec.tensor_meta is not None
    if local_shard.dtype != spec.tensor_meta.dtype:
        spec = DTensorSpec(spec.mesh, spec.placements, tensor_meta=spec.tensor_meta._replace(dtype=local_shard.dtype))
    tensor = DTensor(local_shard, spec, requires_grad=False)
    tensor.__class__ = cls
    return tensor


@torch.compiler.disable
def by_dtensors_rules(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run it as if all sharded tensors had torch's own class."""
    given = {}

    def unwrap(tensor: DTensor) -> DTensor:
        plain = from_local_and_spec(local(tensor), tensor._spec)
        given[id(plain)] = tensor
        return plain

    args, kwargs = tree_map_only(DTensor, unwrap, (args, kwargs))
    result = operator(*args, **kwargs)
    return given.get(id(result), result)


def set_local_shard(tensor: DTensor, local_shard: Tensor) -> None:
    tensor._local_tensor = local_shard


def stage_as_dtensors(cls: type[DTensor], copy_class: type[DTensor], patches: Patches) -> None:
    """Have ``dcp.async_save`` copy only the local shard of a tensor of ``cls``, into a tensor of ``copy_class``."""
    try:
        require("`dcp.async_save`")
    except ImportError:  # A run does not need it.
        return
    from torch.distributed.checkpoint._state_dict_stager import StateDictStager

    def copy(original: Callable[..., Tensor], stager: object, value: object, *args: Any, **kwargs: Any) -> object:
        if not isinstance(value, cls):
            return original(stager, value, *args, **kwargs)
        return from_local_and_spec(original(stager, local(value), *args, **kwargs), value._spec, copy_class)

    patches.wrap(StateDictStager, "StateDictStager.deepcopy_with_tensor_offload", copy)


class SubclassTables:
    """Torch's tables of tensor classes, in which ours stand while any sharded tensor exists."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._added: set[type] = set()

    def add(self, cls: type, is_traceable: bool) -> None:
        """Torch chooses its foreach kernels by a tensor's exact type, and its compiler would apply ``DTensor``'s rules.

        The operators of a class that is not traceable run eagerly, between two graphs.
        """
        if cls in self._added:
            return
        self._added.add(cls)
        for types in (optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types):
            types.append(cls)  # type: ignore[arg-type]
            self._patches.undo_with("_foreach_supported_types", types.remove, cls)
        if not is_traceable:
            untraced = torch._dynamo.config.nontraceable_tensor_subclasses
            untraced.add(cls)
            self._patches.undo_with("config.nontraceable_tensor_subclasses", untraced.discard, cls)


@runtime.shared
def subclass_tables(patches: Patches) -> SubclassTables:
    return SubclassTables(patches.enter_context(Patches()))


class SubclassDispatch(TorchDispatchMode):
    """Torch 2.11 sends a subclass's operators straight to ``DTensor``. A mode comes before that."""

    IS_NEEDED = torch.__version__ < "2.12"

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        types: Sequence[type[Any]],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        own = next((cls for cls in types if issubclass(cls, DTensor | Slotless) and cls is not DTensor), None)
        if own is None:
            return operator(*args, **(kwargs or {}))
        return own.__torch_dispatch__(operator, types, args, kwargs or {})


def watch_local_shards(callback: Callable[[], None], patches: Patches) -> None:
    """Call ``callback`` before any ``DTensor`` gives out its local shard, as it does for every operation.

    Version counters would not do: they miss edits through ``.data`` and by foreach operators.
    """
    for cls in (DTensor, Slotless):
        stored = vars(cls)["_local_tensor"]

        def get(tensor: DTensor, read: Callable[[DTensor], Tensor] = stored.__get__) -> Tensor:
            callback()
            return read(tensor)

        patches.replace(cls, "DTensor._local_tensor", property(get, stored.__set__, stored.__delete__))


def distributed(
    local_shard: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    """Like ``DTensor.from_local``, which would move an offloaded shard to the GPU."""
    meta = TensorMeta(torch.Size(shape), torch.empty(tuple(shape), device="meta").stride(), local_shard.dtype)
    return DTensor(local_shard, DTensorSpec(mesh, tuple(placements), tensor_meta=meta), requires_grad=False)


def _operator_handlers() -> dict[OpOverload, Callable[..., object]]:
    """The live table in which ``DTensor`` looks before it applies its rules."""
    return DTensor._op_dispatcher._custom_op_handlers


def _handle(patches: Patches, target: str, operators: Iterable[OpOverload], handler: OperatorHandler) -> None:
    """Let ``handler`` run these operators for ``DTensor``s, except those for which torch has a handler of its own."""
    handlers = _operator_handlers()
    added = [operator for operator in operators if operator not in handlers]

    def remove() -> None:
        for operator in added:
            del handlers[operator]

    patches.undo_with(target, remove)
    handlers.update(dict.fromkeys(added, handler))


def run_fused_optimizers_on_local_shards(patches: Patches) -> None:
    """Hand the local shards straight to the kernels, which are elementwise."""

    def on_local_shards(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        operator(*([local(tensor) for tensor in arg] if isinstance(arg, list) else arg for arg in args), **kwargs)

    packets = (getattr(torch.ops.aten, f"_fused_{name}_") for name in ("sgd", "adam", "adamw", "adagrad"))
    _handle(
        patches, "aten._fused_optimizers", (op for p in packets for op in (p.default, p.tensor_lr)), on_local_shards
    )


def after_slicing(patches: Patches, callback: Callable[[DTensor, DTensor], DTensor]) -> None:
    """Replace each slice of a ``DTensor`` by ``callback(tensor, slice)``."""
    handlers = _operator_handlers()

    def sliced(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        del handlers[operator]
        try:
            return tree_map_only(DTensor, functools.partial(callback, args[0]), operator(*args, **kwargs))
        finally:
            handlers[operator] = sliced

    aten = torch.ops.aten
    operators = aten.slice.Tensor, aten.select.int, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int
    _handle(patches, "aten._slicing_operators", operators, sliced)


def handle_random_operators(patches: Patches, handler: OperatorHandler) -> None:
    _handle(patches, "aten._random_operators", _random_operators(), handler)


@functools.cache
def _random_operators() -> list[OpOverload]:
    names = "rand_like randn_like randint_like normal_ uniform_ random_ bernoulli bernoulli_ exponential_ normal"
    packets = [getattr(torch.ops.aten, name) for name in names.split()]
    return [getattr(packet, overload) for packet in packets for overload in packet.overloads()]


def check_before_item(check: Callable[[DTensor], None], patches: Patches) -> None:
    """Call ``check`` before any ``DTensor`` becomes a Python number."""

    def item(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        check(args[0])
        return operator(local(args[0]))

    _handle(patches, "aten._local_scalar_dense", [torch.ops.aten._local_scalar_dense.default], item)

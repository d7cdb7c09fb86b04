"""Makes copies of a sharded module, in memory or on disk, plain modules with full tensors."""

import copy
import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import filterfalse
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.fsdp2.modules import strip
from lightning_hsdp._torch.modules import hook_tables, is_scripted
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.protocol.gathers import UNNAMED, GatherCoordinator, Mode
from lightning_hsdp.engine.proxy.parameters import ParameterRecord
from lightning_hsdp.engine.proxy.records import ShardRecord, record_of
from lightning_hsdp.engine.proxy.sharded import ShardedTensor
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.mesh.placement import whole
from lightning_hsdp.support.messages import WHOLE_MODEL
from lightning_hsdp.support.patches import Patches, without_patches
from lightning_hsdp.weights import huggingface
from lightning_hsdp.weights.replaced import redirect_to, successor
from lightning_hsdp.weights.slots import MODEL


def allow_copies(
    root: nn.Module, modules_with_shards: set[nn.Module], coordinator: GatherCoordinator, patches: Patches
) -> None:
    """``modules_with_shards`` are those that have a sharded parameter somewhere below them."""
    for module in filterfalse(is_scripted, root.modules()):
        patches.replace(module, "Module.__reduce_ex__", partial(_plain_reduction, module, coordinator))
    for module in modules_with_shards:
        patches.replace(module, "Module.__deepcopy__", partial(_plain_copy, module, coordinator))
        if huggingface.is_model(module) or huggingface.is_peft_model(module):
            patches.wrap(module, "PreTrainedModel.save_pretrained", partial(_save_pretrained, module, coordinator))


@contextmanager
def _looking_plain(modules: Iterable[nn.Module]) -> Iterator[None]:
    """For a moment, each module looks as it did before it was sharded."""
    with ExitStack() as undo:
        for module in list(filterfalse(is_scripted, modules)):
            undo.callback(object.__setattr__, module, "__class__", type(module))
            undo.callback(object.__setattr__, module, "__dict__", vars(module))
            tables = {name: table.copy() for name, table in hook_tables(module).items()}
            object.__setattr__(module, "__dict__", without_patches(vars(module)) | tables)
            forget_sharding(module)
            strip(module)
        yield


def _plain_copy(root: nn.Module, coordinator: GatherCoordinator, memo: dict[int, object]) -> nn.Module:
    coordinator.refuse_other_threads("copies a module")
    with _looking_plain(root.modules()):
        return copy.deepcopy(root, memo)


def _plain_reduction(module: nn.Module, coordinator: GatherCoordinator, protocol: int) -> Any:
    """The ``__reduce_ex__`` for pickle and ``copy.copy``, which go on to ask its children and its parameters."""
    coordinator.refuse_other_threads("pickles a module")
    with _looking_plain([module]):
        return module.__reduce_ex__(protocol)


def forget_sharding(module: nn.Module) -> None:
    vars(module).pop(MODEL, None)
    vars(module).update({key: None for key, value in vars(module).items() if isinstance(value, DeviceMesh)})


def unshard_snapshots(coordinator: GatherCoordinator, peers: HostGroup) -> None:
    """All ranks call this after a model is unsharded. It unshards what user code has kept, such as the best weights."""
    gc.collect()
    found = [(each, record_of(each)) for each in gc.get_objects() if type(each) is ShardedTensor]
    kept: dict[int, list[Tensor]] = {}
    records: dict[int, ShardRecord] = {}
    for tensor, record in found:
        if isinstance(record, ParameterRecord) and record_of(successor(record.shard)) is not record:
            redirect_to(tensor, successor(record.shard).detach())
        elif record and record.coordinator is coordinator and record.number != UNNAMED and record.is_snapshot:
            kept.setdefault(record.number, []).append(tensor)
            records[record.number] = record
    for number in agreements.numbers_on_every_rank(peers, kept):
        value = whole(records[number].to_gather()).to("cpu", copy=True)
        for snapshot in kept[number]:
            redirect_to(snapshot, value)


def _save_pretrained(
    module: nn.Module, coordinator: GatherCoordinator, original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if kwargs.get("state_dict") is None and any(map(record_of, module.parameters())):
        if coordinator.mode is not Mode.RUNNING:
            raise RuntimeError(
                f"`save_pretrained` needs whole weights, but the model is sharded. {WHOLE_MODEL}"
                " Or save a checkpoint, and run `lightning-hsdp export` on it."
            )
        full_tensors: dict[int, Tensor] = {}

        def gathered(value: object) -> object:
            if not isinstance(value, DTensor) or (record := record_of(value)) is None:
                return value
            if record.number not in full_tensors:  # Tied weights must stay one tensor.
                full_tensors[record.number] = record.fetch().cpu()
            return full_tensors[record.number]

        kwargs["state_dict"] = {key: gathered(value) for key, value in module.state_dict().items()}
    return original(*args, **kwargs)

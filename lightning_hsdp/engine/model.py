"""A sharded module, as adapters use it. It stays with the module from one run to the next."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import from_local_and_spec, local, local_and_spec, subclass_tables
from lightning_hsdp._torch.fsdp2.modules import (
    hide_from_transformers,
    show_to_transformers,
    state_of,
    without_fsdp_hooks,
)
from lightning_hsdp._torch.fsdp2.unit import Unit, units_in
from lightning_hsdp._torch.modules import is_scripted, move_metrics, own_buffers, own_parameters
from lightning_hsdp._torch.tensors import own_grad, without_overrides
from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.engine.backward.gradients import Gradients
from lightning_hsdp.engine.backward.router import backward_router
from lightning_hsdp.engine.backward.run import reduce_what_is_left
from lightning_hsdp.engine.buffers import Buffers
from lightning_hsdp.engine.half import route_copies
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.protocol.barriers import Barriers
from lightning_hsdp.engine.protocol.user_collectives import Coordinators, intercepted_collectives
from lightning_hsdp.engine.proxy.assignments import data_access, follow_conversions, refuse_replacements
from lightning_hsdp.engine.proxy.copies import allow_copies, unshard_snapshots
from lightning_hsdp.engine.proxy.gradient_access import gradients_of_shards
from lightning_hsdp.engine.proxy.loading import accept_any_layout
from lightning_hsdp.engine.proxy.records import record_of
from lightning_hsdp.engine.proxy.sharded import ShardedTensor, refused_partial_items
from lightning_hsdp.engine.proxy.tracing import allow_tracing
from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.engine.schedule import GatherSchedule, Phase
from lightning_hsdp.engine.unit_hooks import EngineHooks
from lightning_hsdp.mesh.placement import own_box, whole
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.optim.shards import ELEMENTWISE, adopt_state
from lightning_hsdp.optim.state import move_to_host, parameters, swap_in_shards, warn_of_half_weights
from lightning_hsdp.parallel import SameBatchChecks
from lightning_hsdp.replica_sync.all_reduce import ReplicaSync
from lightning_hsdp.replica_sync.exact import average_what_differs
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.replica_sync.modes import build_sync
from lightning_hsdp.sharding import hooks
from lightning_hsdp.sharding.apply import shard_model
from lightning_hsdp.sharding.undo import make_whole, plain_parameter, release
from lightning_hsdp.sharding.units import UnitPlan, select
from lightning_hsdp.support.messages import rank_zero_warn
from lightning_hsdp.support.patches import Patches, suspended, temporarily
from lightning_hsdp.weights import huggingface
from lightning_hsdp.weights.init.initialization import Initialization
from lightning_hsdp.weights.replaced import successor
from lightning_hsdp.weights.slots import MODEL, Slot, plain_name, slots_of


class ShardedModel:
    """Shards a module in place, and ties together the parts that run it. `step.py` has the order in which they do."""

    # Those of the job that runs it, which sets them.
    barriers: Barriers

    def __init__(
        self,
        module: nn.Module,
        link: Link,
        tracker: ShardTracker,
        options: ShardingOptions,
        initialization: Initialization,
    ) -> None:
        self.module = module
        self.link = link
        self.topology = link.topology
        self.tracker = tracker
        self.coordinator = tracker.coordinator
        self.options = options
        self.has_warned_of_pinning = False
        self.is_stepping = False
        # While user code is to start the strategy's backward: the thread on which it will.
        self.awaits_backward_on: int | None = None
        # While the weights are not fit to resume from, the reason. No checkpoint is saved on an exception then.
        self.unsafe_to_save_because: str | None = None
        self._hidden: list[nn.Module] = []
        # Everything that is undone when the module is no longer sharded.
        self._patches = Patches()
        subclass_tables.keep_for(self._patches).add(ShardedTensor, is_traceable=False)

        policy = options.checkpointing_policy
        named = [] if policy == "auto" else select("activation_checkpointing_policy", policy, module)
        plan, self.parallel_layers = shard_model(module, link, options, initialization)
        self.checkpointed = plan.blocks if policy == "auto" else named
        if policy == "auto" and not self.checkpointed:
            rank_zero_warn("`activation_checkpointing_policy='auto'` has no effect, since the model is a single unit.")
        self.joined = plan.joined
        self._slots = [slot for slot in slots_of(module) if slot.is_parameter]
        self.params: dict[str, Any] = {plain_name(slot.name): slot.tensor for slot in self._slots}
        self.names = {id(param): name for name, param in self.params.items()}

        self._take_over_units()
        self._patch_torch()
        self._build_engine(plan)
        self._install_hooks(plan.above_root_parameters() | {module})
        self._set_prefetch()
        self._devices_at_first = self._devices()
        self.router.add(self)
        vars(module)[MODEL] = self

    def _take_over_units(self) -> None:
        self.units = [unit for unit in units_in(self.module) if unit.params or unit.module is self.module]
        self.root = self.units[0]
        self.root.take_over_root_hooks()
        for unit in self.units:
            unit.number = next(Coordinators.current().unit_numbers)
            self.coordinator.units[unit.number] = unit
        if self.options.dtypes.param is not None:
            hooks.keep_dtypes(self.module, self._slots, self.units)

    def _patch_torch(self) -> None:
        """These are for the whole process, and last while any model is sharded."""
        self.router = backward_router.keep_for(self._patches)
        data_access.keep_for(self._patches).units.update(self.units)
        gradients_of_shards.keep_for(self._patches)
        intercepted_collectives.keep_for(self._patches)
        refused_partial_items.keep_for(self._patches)

    def _build_engine(self, plan: UnitPlan) -> None:
        self.expects_unused = hooks.keep_layer_drop(self.module) or self.options.find_unused_parameters
        options = replace(self.options, find_unused_parameters=self.expects_unused)
        self.sync = build_sync(self.link, self.params)
        self.same_batch = SameBatchChecks(
            self.module, self.parallel_layers, self.topology, self.coordinator, self.names
        )
        self.schedule = GatherSchedule(
            self.units, self.link, self.tracker, self.same_batch, self.names, options, self._patches
        )
        route_copies(self.schedule.parameters, plan, options, self.parallel_layers, self._patches)
        self.gradients = Gradients(self.schedule, self.params, self.link, self.sync, self.same_batch, options)
        self.buffers = Buffers(self.module, self.link, self.coordinator, options.buffer_sync)
        for unit in self.units:
            unit.attach(EngineHooks(unit, self.schedule, self.gradients))
            self._patches.callback(unit.detach)

    @staticmethod
    def of(module: nn.Module | None) -> "ShardedModel | None":
        return vars(module).get(MODEL) if module is not None else None

    def reuse_or_undo(self, topology: Topology, options: ShardingOptions) -> bool:
        """Whether the shards fit a new run. If they do not, the module is ready to be sharded again."""
        if self.phase is Phase.UNSHARDED:
            raise RuntimeError("A Trainer cannot run inside `strategy.unsharded()`. Call it after the block.")
        self.reshard()
        self.schedule.parameters.refuse_different_edits()
        self.unsafe_to_save_because = None
        old, new = ([*each.mesh.get_all_groups(), each.replica.host] for each in (self.topology, topology))
        # A parameter may have been replaced or moved, as by `model.cpu()`, and on only some ranks.
        fits = old == new and options == self.options and self._devices() == self._devices_at_first
        if agreements.on_every_rank(topology.world, fits):
            for parameter in self.schedule.parameters.all:
                parameter.link()
            self._return_to_device()
            return True
        self._take_apart()
        return False

    def hide_from_transformers(self) -> None:
        """Until the run ends. Its ``generate`` would wait for all ranks, which is needed only while they do not serve each other."""
        models = filter(huggingface.is_model, self.module.modules())
        self._hidden += [module for module in models if hide_from_transformers(module)]

    def _take_apart(self) -> None:
        """Its parameters are still shards afterwards, but of no unit."""
        self._patches.close()
        release(self.module)
        del vars(self.module)[MODEL]

    def make_whole(self, optimizers: Sequence[Optimizer]) -> "FormerModel":
        """On all ranks: leave the plain module on the host. The optimizers keep their state, still in shards, there."""
        self.reshard()
        with self.coordinator.spmd_region(), torch.inference_mode(False):
            self._take_apart()
            params = dict(self.params)
            # `replica_sync` lays its state out like these. They stay shards, while the parameters turn whole.
            self.params |= {
                name: from_local_and_spec(*local_and_spec(p)) for name, p in params.items() if isinstance(p, DTensor)
            }
            make_whole(self.module)
            self.module.cpu()
        for optimizer in optimizers:
            move_to_host(optimizer)
        with self.coordinator.spmd_region(), torch.inference_mode(False):
            unshard_snapshots(self.coordinator, self.topology.replica.host)
        params = {name: successor(param) for name, param in params.items()}
        sync = self.sync if self.sync.saved_as else ReplicaSync(self.link, {})
        names = {id(param): name for name, param in params.items()}
        return FormerModel(self.module, params, names, sync, self.keeps_own_buffers)

    def _devices(self) -> dict[int, Any]:
        """Each parameter's identity, and where it lies and what it is if it is a shard."""
        return {
            id(p): (local(p).device, p.dtype, record_of(p)) if isinstance(p, DTensor) else None
            for p in self.module.parameters()
        }

    def _return_to_device(self) -> None:
        """Between runs, Lightning moves logged metrics to the host, and users may add buffers there."""
        for slot in slots_of(self.module):
            if not isinstance(slot.tensor, DTensor) and slot.tensor.device != self.topology.device:
                slot.tensor.grad = None
                slot.tensor.data = slot.tensor.data.to(self.topology.device)
        move_metrics(self.module, self.topology.device)

    def _install_hooks(self, above_root_params: set[nn.Module]) -> None:
        self.parallel_layers.install(self._patches)
        # Units come from the outside in, so each module ends up with the innermost one around it.
        unit_around = {module: unit for unit in self.units for module in unit.module.modules()}
        for module in self.checkpointed:
            is_repeatable = partial(self._is_repeatable, unit_around[module])
            hooks.checkpoint_activations(module, self.topology.device, self._patches, is_repeatable)
        units = {module for module in self.module.modules() if state_of(module) is not None}
        handles = self.schedule.install(above_root_params | units, self.joined)
        for module in self.module.modules():
            if (own_parameters(module) or own_buffers(module)) and not is_scripted(module):
                handles.append(accept_any_layout(module, self.coordinator))
            if (held := self.schedule.parameters.of_module(module)) or module in units:
                follow_conversions(module, held, unit_around[module] if module in units else None, self._patches)
            if isinstance(module, nn.RNNBase) and any(isinstance(p, DTensor) for p in module.parameters()):
                hooks.keep_weights_apart(module, self._patches)
            is_norm = "Norm" in type(module).__name__ and any(True for _ in module.parameters(recurse=False))
            if is_norm and self.options.dtypes.param is not None and self.topology.device.type == "cpu":
                handles.append(hooks.match_input_dtype(module))
        for handle in handles:
            self._patches.enter_context(handle)
        for region in self.parallel_layers.regions:
            region.note_own_changes()
        sharded = [slot for slot in self._slots if isinstance(slot.tensor, DTensor)]
        holders = {module for slot in sharded for path in slot.paths for module in path} | {self.module}
        allow_copies(self.module, holders, self.coordinator, self._patches)
        allow_tracing(holders, self._lent_whole, self._patches)
        refuse_replacements(holders, self._patches)

    def _is_repeatable(self, unit: Unit) -> bool:
        """Outside its unit's call, as in ``block.forward(x)``, a module has stored weights, and in backward rounded ones."""
        return self.options.dtypes.param is None or unit.in_forward or self.phase in (Phase.BACKWARD, Phase.UNSHARDED)

    def _set_prefetch(self) -> None:
        for unit, following in zip(self.units, [*self.units[1:], None], strict=True):
            # Not from the root, which is gathered before `training_step` has had its chance to edit weights.
            if self.options.forward_prefetch and following is not None and unit is not self.root:
                unit.methods.set_modules_to_forward_prefetch([following.methods])
            # An empty list means the default, so name the unit itself, which is already gathered.
            if not self.options.backward_prefetch:
                unit.methods.set_modules_to_backward_prefetch([unit.methods])

    @property
    def phase(self) -> Phase:
        return self.schedule.phase

    def updating(self) -> AbstractContextManager[None]:
        """Around the parts of a training batch that are neither forward nor backward."""
        return self.schedule.updating()

    def accumulating(self, enabled: bool = True) -> AbstractContextManager[None]:
        """Around a backward whose gradients stay inside the replica for now."""
        return temporarily(self.gradients, "deferred", enabled)

    @property
    def is_accumulating(self) -> bool:
        return self.gradients.in_window

    def reshard(self) -> None:
        """Free all gathered weights, so that ``parameters()`` gives what the optimizer holds."""
        self.schedule.reshard()

    def pass_on_freezing(self) -> None:
        """Give the gathered copies their shards' ``requires_grad``."""
        for param in (param for unit in self.units for param in unit.params):
            if param.gathered is not None:
                param.gathered.requires_grad_(param.shard.requires_grad)

    def shards_by_copy(self) -> dict[int, nn.Parameter]:
        """Each shard, by the identity of its gathered copy."""
        return {id(p.gathered): p.shard for unit in self.units for p in unit.params if p.gathered is not None}

    def zero_grad(self, module: nn.Module, set_to_none: bool = True) -> None:
        """For the model or a part of it, also while its modules hold gathered copies."""
        shards = self.shards_by_copy()
        params = nn.ParameterList(shards.get(id(param), param) for param in module.parameters())
        self.gradients.discard(params)
        params.zero_grad(set_to_none)

    def add_optimizer(self, optimizer: Optimizer, patches: Patches) -> None:
        warn_of_half_weights(optimizer, self.names, self.options.dtypes)
        with suppress(AttributeError):  # A wrapper around another optimizer may have no hooks.
            patches.enter_context(optimizer.register_load_state_dict_post_hook(adopt_state))
            patches.enter_context(optimizer.register_load_state_dict_pre_hook(swap_in_shards))
            patches.enter_context(optimizer.register_step_pre_hook(swap_in_shards))
        if self.options.accumulate_unsharded:
            patches.before(optimizer, "Optimizer.zero_grad", lambda: self.gradients.discard(parameters(optimizer)))

    def before_update(self, optimizer: Optimizer) -> None:
        if any(visit.is_call for visit in self.schedule.visits):  # A forward has had no backward yet.
            for parameter in filter(None, map(self.schedule.parameters.find, parameters(optimizer))):
                parameter.before_write()

    def after_update(self, optimizer: Optimizer) -> None:
        """Under DDP, autograd counts the steps of torch's own optimizers, unless they are fused."""
        if type(optimizer) not in ELEMENTWISE or self.options.dtypes.param is not None:
            return
        has_calls = any(visit.is_call for visit in self.schedule.visits)
        counted = {id(p) for group in optimizer.param_groups if not group.get("fused") for p in group["params"]}
        with without_overrides():
            for parameter in self.schedule.parameters.all if has_calls else self.schedule.parameters.of[self.root]:
                is_updated = id(parameter.shard) in counted and own_grad(parameter.shard) is not None
                if is_updated and not parameter.is_rounded_for_autocast:
                    parameter.outdate_graphs()

    def finish_reductions(self) -> None:
        """Make each parameter's ``grad`` the gradient that the optimizer is to use."""
        if self.gradients.in_window:
            reduce_what_is_left(self)
        self.reshard()
        self.schedule.parameters.gather_unrounded()

    def advance_round(self) -> None:
        with self.gradients.peer_wait.running(), self.gradients.replica_wait.running():
            self.sync.advance()

    def refresh_views(self) -> None:
        """Views of the weights that user code has kept must show the new values."""
        for parameter in self.schedule.parameters.all if self.tracker.full_copies else ():
            parameter.refresh_full_copies()

    @property
    def is_in_use(self) -> bool:
        """Whether a backward might pass through it."""
        is_open = self.root.in_forward or self.tracker.reads_in_backward or any(self.schedule.visits)
        return is_open and self.phase is not Phase.UNSHARDED and ShardedModel.of(self.module) is self

    @property
    def is_in_training_batch(self) -> bool:
        return self.phase in (Phase.FORWARD, Phase.BACKWARD, Phase.UPDATE)

    @property
    def is_warming_up(self) -> bool:
        return self.sync.is_warming_up

    def finish_device_checks(self) -> None:
        self.schedule.untraced.finish()
        self.same_batch.finish()

    @property
    def has_unshared_edits(self) -> bool:
        """Whether user code may have changed weights in this replica in another way than in the others."""
        is_between_steps = self.phase in (Phase.IDLE, Phase.UPDATE)
        return is_between_steps and self.schedule.parameters.may_differ_across_replicas

    def share_edits(self) -> None:
        if self.schedule.parameters.follow_first_replica():
            self.reshard()

    @property
    def has_unshared_buffers(self) -> bool:
        return not self.is_accumulating and self.buffers.have_changed

    @property
    def keeps_own_buffers(self) -> bool:
        return self.buffers.stay_apart

    def finish_round(self, applies_round: bool = False) -> bool:
        """On all ranks: leave replicas that train alone with the same weights and buffers. Returns whether any differed."""
        if not self.link.local_sgd:
            return False
        self.reshard()
        if applies_round:
            self.sync.apply_round()
        differed = [self.sync.finish_round(), self._average_late_parameters()]
        have_changed = agreements.on_any_rank(self.topology.world, any(differed))
        self.buffers.share_across_replicas()
        self.refresh_views()
        return have_changed

    def _average_late_parameters(self) -> bool:
        """Those that have joined the module since it was sharded, such as a teacher's, if all ranks have them."""
        late = [param for param in self.module.parameters() if id(param) not in self.names]
        kinds = [(param.shape, param.dtype) for param in late]
        is_alike = agreements.same_late_parameters(self.topology.world, zlib.crc32(repr(kinds).encode()))
        return is_alike and average_what_differs(list(map(local, late)), self.link)

    def reset(self) -> None:
        """Forget the step that an exception or the end of a run has cut short."""
        self.schedule.reset()
        self.gradients.reset()
        while self._hidden:
            show_to_transformers(self._hidden.pop())

    def time_waits(self, enabled: bool) -> None:
        self.gradients.replica_wait.enabled = self.gradients.peer_wait.enabled = enabled
        for unit in self.units:
            unit.time_all_reduce(self.gradients.replica_wait)

    def take_waits(self) -> tuple[float, float]:
        """Seconds since the last call that this rank waited on replicas, and on anyone."""
        waited = self.gradients.peer_wait.take()
        for ranks in (self.topology.world, self.topology.replica.host):
            waited, ranks.waited = waited + ranks.waited, 0.0
        return self.gradients.replica_wait.take(), waited

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        if self.phase is Phase.UNSHARDED:
            yield
            return
        self.reshard()
        shards = {slot: slot.tensor for slot in self._slots if isinstance(slot.tensor, DTensor)}
        values = {slot: whole(shard).clone() for slot, shard in shards.items()}
        for slot, value in values.items():
            if (parameter := self.schedule.parameters.find(slot.tensor)) and parameter.is_rounded_for_autocast:
                parameter.keep_values_for_graphs(value)
        with self._as_plain_module(values):
            for slot, shard in shards.items():
                if shard.requires_grad:
                    slot.tensor.register_hook(_refuse_gradient)
            yield
            with torch.no_grad():
                for slot, shard in shards.items():
                    local(shard).copy_(slot.tensor[own_box(shard)])
            for parameter in self.schedule.parameters.all:
                parameter.may_differ_across_replicas = True
        if self.phase in (Phase.FORWARD, Phase.EVALUATION):
            self.schedule.enter()

    @contextmanager
    def _lent_whole(self, part: nn.Module) -> Iterator[None]:
        """Like `unsharded`, for code that only reads ``part``. One rank may enter it alone."""
        inside = set(map(id, part.modules()))
        slots = [slot for slot in self._slots if any(id(module) in inside for module, _ in slot.holders)]
        records = {slot: record_of(slot.tensor) for slot in slots}
        with self._as_plain_module({slot: record.fetch() for slot, record in records.items() if record}):
            yield

    @contextmanager
    def _as_plain_module(self, values: Mapping[Slot, Tensor]) -> Iterator[None]:
        held = {slot: slot.tensor for slot in values}
        with without_fsdp_hooks(self.module) as undo, temporarily(self.schedule, "phase", Phase.UNSHARDED):
            undo.enter_context(temporarily(self.parallel_layers, "is_suspended", True))
            for module in self.module.modules():
                undo.enter_context(suspended(module, ("forward", "__prepare_scriptable__")))
            undo.callback(self._put, held)
            shards = {slot: getattr(record_of(tensor), "shard", tensor) for slot, tensor in held.items()}
            self._put({slot: plain_parameter(shards[slot], value) for slot, value in values.items()})
            yield

    def _put(self, tensors: Mapping[Slot, Tensor]) -> None:
        with self.coordinator.spmd_region():
            for slot, tensor in tensors.items():
                slot.put(tensor)


@dataclass(frozen=True)
class FormerModel:
    """What a checkpoint needs to know of a model that has been made whole. It lets go of the shards."""

    module: nn.Module
    params: dict[str, Any]
    names: dict[int, str]
    sync: ReplicaSync
    keeps_own_buffers: bool
    phase = Phase.IDLE
    is_accumulating = False
    is_in_training_batch = False
    unsafe_to_save_because = None

    def pass_state_on(self, model: ShardedModel) -> None:
        """To the next run of the same Trainer, which has sharded the module again."""
        shapes = [{name: param.shape for name, param in each.params.items()} for each in (self, model)]
        if model.module is self.module and self.sync.saved_as and shapes[0] == shapes[1]:
            model.sync.load_state(self.sync.shared_state(), self.sync.own_state())


def _refuse_gradient(grad: Tensor) -> NoReturn:
    raise RuntimeError(
        "Gradients cannot reach the weights through `strategy.unsharded()`, whose weights are copies."
        " Compute the loss outside it."
    )

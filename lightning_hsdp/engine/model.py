"""A sharded module, as adapters use it. It stays with the module from one run to the next."""

from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local, subclass_tables
from lightning_hsdp._torch.fsdp2.modules import (
    hide_from_transformers,
    show_to_transformers,
)
from lightning_hsdp._torch.fsdp2.unit import units_in
from lightning_hsdp._torch.modules import move_metrics
from lightning_hsdp._torch.optim import add_step_pre_hook
from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.engine.backward.gradients import Gradients
from lightning_hsdp.engine.backward.router import backward_router
from lightning_hsdp.engine.backward.run import reduce_what_is_left
from lightning_hsdp.engine.buffers import Buffers
from lightning_hsdp.engine.half import route_copies
from lightning_hsdp.engine.module_hooks import install_module_hooks
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.protocol.barriers import Barriers
from lightning_hsdp.engine.protocol.user_collectives import Coordinators, intercepted_collectives
from lightning_hsdp.engine.proxy.assignments import data_access
from lightning_hsdp.engine.proxy.gradient_access import gradients_of_shards
from lightning_hsdp.engine.proxy.records import record_of
from lightning_hsdp.engine.proxy.sharded import ShardedTensor, refused_partial_items, staged_shards
from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.engine.schedule import GatherSchedule, Phase
from lightning_hsdp.engine.unit_hooks import EngineHooks
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.optim.shards import adopt_state
from lightning_hsdp.optim.state import parameters, swap_in_shards, warn_of_half_weights
from lightning_hsdp.parallel import SameBatchChecks
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.replica_sync.modes import build_sync
from lightning_hsdp.sharding import hooks
from lightning_hsdp.sharding.apply import shard_model
from lightning_hsdp.sharding.undo import release
from lightning_hsdp.sharding.units import UnitPlan, select
from lightning_hsdp.support.messages import rank_zero_warn
from lightning_hsdp.support.patches import Patches, temporarily
from lightning_hsdp.weights import huggingface
from lightning_hsdp.weights.init.initialization import Initialization
from lightning_hsdp.weights.slots import MODEL, plain_name, slots_of


class ShardedModel:
    """Shards a module in place, and ties together the parts that run it. `step.py` has the order in which they do."""

    # The barriers of the job that runs this model. `Job.shard` sets them for each run.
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
        self._has_optimizer = False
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
        self.slots = [slot for slot in slots_of(module) if slot.is_parameter]
        self.params = {plain_name(slot.name): slot.tensor for slot in self.slots}
        self.names = {id(param): name for name, param in self.params.items()}

        self._take_over_units()
        self._patch_torch()
        self._build_engine(plan)
        install_module_hooks(self, plan, self._patches)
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
            hooks.keep_dtypes(self.module, self.slots, self.units)

    def _patch_torch(self) -> None:
        """These are for the whole process, and last while any model is sharded."""
        self.router = backward_router.keep_for(self._patches)
        data_access.keep_for(self._patches).units.update(self.units)
        gradients_of_shards.keep_for(self._patches)
        intercepted_collectives.keep_for(self._patches)
        refused_partial_items.keep_for(self._patches)
        staged_shards.keep_for(self._patches)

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
        has_same_groups = _groups(self.topology) == _groups(topology)
        # A parameter may have been replaced or moved, as by `model.cpu()`, and on only some ranks.
        fits = has_same_groups and options == self.options and self._devices() == self._devices_at_first
        if agreements.on_every_rank(topology.world, fits):
            for parameter in self.schedule.parameters.all:
                parameter.link()
            self._return_to_device()
            return True
        self.take_apart()
        return False

    def hide_from_transformers(self) -> None:
        """Until the run ends. Its ``generate`` would wait for all ranks, which the protocol makes needless."""
        models = filter(huggingface.is_model, self.module.modules())
        self._hidden += [module for module in models if hide_from_transformers(module)]

    def take_apart(self) -> None:
        """Its parameters are still shards afterwards, but of no unit."""
        self._patches.close()
        release(self.module)
        del vars(self.module)[MODEL]

    def _devices(self) -> dict[int, object]:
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
    def has_unaveraged_gradients(self) -> bool:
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
        self._has_optimizer = True
        warn_of_half_weights(optimizer, self.names, self.options.dtypes)
        with suppress(AttributeError):  # A wrapper around another optimizer may have no hooks.
            patches.undo_with(
                "Optimizer.register_hook", optimizer.register_load_state_dict_post_hook(adopt_state).remove
            )
            patches.undo_with(
                "Optimizer.register_hook", optimizer.register_load_state_dict_pre_hook(swap_in_shards).remove
            )
            add_step_pre_hook(optimizer, swap_in_shards, patches)
        if self.options.accumulate_unsharded:
            patches.before(optimizer, "Optimizer.zero_grad", lambda: self.gradients.discard(parameters(optimizer)))

    def finish_reductions(self) -> None:
        """Make each parameter's ``grad`` the gradient that the optimizer is to use."""
        if self.gradients.in_window:
            reduce_what_is_left(self)
        self.reshard()
        self.schedule.parameters.gather_unrounded()

    def refresh_views(self) -> None:
        """Views of the weights that user code has kept must show the new values."""
        if self.tracker.full_copies:
            for parameter in self.schedule.parameters.all:
                parameter.refresh_full_copies()

    @property
    def is_in_use(self) -> bool:
        """Whether a backward might pass through it."""
        is_open = self.root.in_forward or self.tracker.reads_in_backward or any(self.schedule.uses)
        return is_open and self.phase is not Phase.UNSHARDED and ShardedModel.of(self.module) is self

    @property
    def is_in_training_batch(self) -> bool:
        return self.phase in (Phase.FORWARD, Phase.BACKWARD, Phase.UPDATE)

    @property
    def is_warming_up(self) -> bool:
        """A model that no optimizer steps, such as a teacher, would never finish."""
        return self._has_optimizer and self.sync.is_warming_up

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
        return not self.has_unaveraged_gradients and self.buffers.have_changed

    @property
    def keeps_own_buffers(self) -> bool:
        return self.buffers.stay_apart

    def reset(self) -> None:
        """Forget the step that an exception or the end of a run has cut short."""
        self.schedule.reset()
        self.gradients.reset()
        while self._hidden:
            show_to_transformers(self._hidden.pop())

    def time_waits(self, enabled: bool) -> None:
        self.gradients.replica_wait.enabled = enabled
        self.gradients.peer_wait.enabled = enabled
        for unit in self.units:
            unit.time_all_reduce(self.gradients.replica_wait)

    def take_waits(self) -> tuple[float, float]:
        """Seconds since the last call that this rank waited on replicas, and on anyone."""
        waited = self.gradients.peer_wait.take()
        for ranks in (self.topology.world, self.topology.replica.host):
            waited += ranks.waited
            ranks.waited = 0.0
        return self.gradients.replica_wait.take(), waited


def _groups(topology: Topology) -> list[object]:
    return [*topology.mesh.get_all_groups(), topology.replica.host]

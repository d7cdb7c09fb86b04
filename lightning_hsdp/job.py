"""One rank's part in a running job."""

import itertools
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_hsdp import runtime
from lightning_hsdp.checkpoint.manager import Checkpoints
from lightning_hsdp.checkpoint.plugin import CheckpointIOLike, CheckpointPlugin
from lightning_hsdp.config.options import DEFAULT_TIMEOUT
from lightning_hsdp.config.settings import Settings, ShardingOptions
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.precision import ShardedPrecision
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.protocol.barriers import Barriers
from lightning_hsdp.engine.protocol.heartbeat import Heartbeat
from lightning_hsdp.engine.protocol.user_collectives import Coordinators
from lightning_hsdp.engine.proxy.records import record_of
from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.engine.self_check import check_untested_torch
from lightning_hsdp.health.failures import refuse_closed_connections
from lightning_hsdp.health.hints import add_hint
from lightning_hsdp.health.supervisor import Supervisor
from lightning_hsdp.mesh.axes import mesh_shape
from lightning_hsdp.mesh.building import build_topology
from lightning_hsdp.mesh.connection import ClusterEnvironment, connect, store_server
from lightning_hsdp.mesh.host import Channel
from lightning_hsdp.optim.runner import OptimizerRunner
from lightning_hsdp.parallel import SameBatchInputs, watch_splits_by_hand
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.sharding.undo import is_managed
from lightning_hsdp.support.messages import listed
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights.init.initialization import Initialization
from lightning_hsdp.weights.init.late_writes import late_writes_paused
from lightning_hsdp.weights.init.pretrained import warn_if_other_source
from lightning_hsdp.weights.replaced import successor


class StrategyView(Protocol):
    """What a job reads from its strategy, which is one of Lightning's parallel ones."""

    @property
    def settings(self) -> Settings: ...

    @property
    def cluster_environment(self) -> ClusterEnvironment | None: ...

    @property
    def checkpoint_io(self) -> CheckpointIOLike: ...

    @property
    def root_device(self) -> torch.device: ...

    @property
    def process_group_backend(self) -> str | None: ...

    @property
    def world_size(self) -> int: ...

    @property
    def num_processes(self) -> int: ...

    @property
    def node_rank(self) -> int: ...


class Job:
    """Connects the ranks, and owns what they share until teardown.

    It keeps no reference to the strategy, so that a Fabric script can drop that. ``interrupted`` says whether the
    adapter is handling an exception.
    """

    def __init__(self, strategy: StrategyView, precision: ShardedPrecision, interrupted: Callable[[], bool]) -> None:
        settings = strategy.settings
        device = strategy.root_device
        environment = strategy.cluster_environment
        backend = strategy.process_group_backend
        assert environment is not None and backend is not None
        if CheckpointPlugin.of(strategy.checkpoint_io, settings.state_dict_type).is_async:
            settings = replace(settings, async_save=True)
        self.settings: Settings = settings
        mesh_shape(settings.mesh, strategy.world_size, strategy.num_processes)  # Fail before waiting for other nodes.
        refuse_closed_connections()
        self._coordinators.serve_late_reads()
        self.precision = precision
        self.patches = Patches()
        with store_server(environment).watched(settings.timeout or DEFAULT_TIMEOUT):  # Then the watchdog takes over.
            connect(environment, backend, device, settings.timeout, settings.sharding.cpu_offload)
            self.topology = build_topology(settings, device, strategy.num_processes, strategy.node_rank)
            self.link = Link(self.topology, settings.sharding.replica_sync)
            self.coordinator = self._coordinators.of(self.topology.replica.host)
            self.tracker = runtime.for_this_world(ShardTracker, self.coordinator)
            self.checkpoints = Checkpoints(self.link, self.coordinator, settings, precision)
            self.supervisor = Supervisor(self.link, self.checkpoints.saver, settings.stuck_exit_delay, interrupted)
            self._heartbeat = _start_heartbeat(self.link) if self.link.async_rounds else None
        self.patches.callback(self._stop_threads)
        self.barriers = Barriers(
            self.coordinator,
            self.topology.world,
            self.topology.replica.host,
            self.link,
            self._heartbeat,
            self.supervisor,
            self.supervisor.progress,
            runtime.pending_signals,
        )
        precision.attach(self.link, self.coordinator, settings.mixed_precision, self.patches)
        self.options: ShardingOptions = replace(settings.sharding, dtypes=precision.dtypes)
        self.tracker.start_run()
        self._run = self._coordinators.start_run(self.topology, self.barriers.before_collective_of_all)
        # Whether another rank with the same batches comes first, and writes the predictions for both.
        self.repeats_another_rank = self.topology.same_batch.rank > 0
        if self.topology.splits_layers:
            watch_splits_by_hand.keep_for(self.patches)
        if self.topology.shares_batches:
            self.inputs = SameBatchInputs(self.topology, self.coordinator)
            self.inputs.share_random_state()
            self.patches.wrap(Metric, "Metric.sync", partial(_sync_metric, self.topology.data_parallel.group))
            # What Lightning seeds its sampler with, which may differ from rank to rank.
            seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
            self.sampler_seed = agreements.first_random_state(self.topology.same_batch.host, seed)

    @property
    def _coordinators(self) -> Coordinators:
        return Coordinators.current()

    def shard(
        self,
        module: nn.Module,
        options: ShardingOptions,
        initialization: Initialization,
        convert: Callable[[nn.Module], object] | None = None,
    ) -> ShardedModel:
        """Reuse the module's shards if they fit. If not, ``convert`` may first change the plain module."""
        self.coordinator.serve_until_all_arrive()  # `on_load_checkpoint` may have run since the last barrier.
        with self.coordinator.spmd_region(), torch.inference_mode(False), late_writes_paused():
            check_untested_torch(self.topology, options.dtypes)
            model = ShardedModel.of(module)
            if model is not None and model.reuse_or_undo(self.topology, options):
                warn_if_other_source(module, initialization.pretrained, initialization.restored)
            else:
                self.topology.world.together(partial(_refuse_shards_of_another_model, module))
                if convert is not None:
                    convert(module)
                model = ShardedModel(module, self.link, self.tracker, options, initialization)
        if options.dtypes.param is not None:
            # A call outside a step would otherwise give float32 inputs to half weights.
            model.schedule.autocast = self.precision.forward_context
        model.hide_from_transformers()
        model.barriers = self.barriers
        model.sync.check_others = self.barriers.check_other_replicas
        self.barriers.add_model(model)
        return model

    def runner_for(self, optimizer: Optimizer, patches: Patches) -> OptimizerRunner:
        """All ranks must call it, since the first call in a run chooses the optimizer's layout."""
        runner = OptimizerRunner.of(optimizer)
        if runner is not None and runner.link is self.link:
            return runner
        return OptimizerRunner(optimizer, self.link, self.tracker, self.settings.optimizer_layout, patches)

    def end_run(self, is_in_order: bool) -> None:
        """From here on, the other ranks may have left. ``is_in_order`` is whether all ranks get here."""
        self._coordinators.end_run(self._run, is_in_order)
        self.tracker.end_run()

    def _stop_threads(self) -> None:
        if self._heartbeat is not None:
            self._heartbeat.stop()
        self.supervisor.close()

    def finish_background_work(self) -> None:
        """Before the process ends. A slower replica may still need the last round that this one has sent."""
        self.checkpoints.saver.wait()
        if self.link.async_rounds:
            self.link.round_executor.join()
            self._stop_threads()

    def fail(self, error: BaseException) -> None:
        """End the run on this rank, and report the error to the others."""
        add_hint(error, self.topology.splits_layers)
        self.end_run(is_in_order=False)
        try:
            self.checkpoints.saver.wait()  # The other ranks' writers still need this one's.
        except Exception as save_error:
            warnings.warn(f"A checkpoint that was being saved in the background failed: {save_error!r}", stacklevel=1)
        self.supervisor.failures.spread(error)


def _start_heartbeat(link: Link) -> Heartbeat:
    # A process may hold two jobs at once, and they share their groups.
    leaders = Channel(link.on_host("heartbeat"), next(runtime.for_this_world(itertools.count)))
    heartbeat = Heartbeat(leaders, link.topology.replica.members)
    if link.topology.replica.rank == 0:
        heartbeat.start()
    return heartbeat


def _refuse_shards_of_another_model(module: nn.Module) -> None:
    params = {name: successor(param) for name, param in module.named_parameters()}
    if taken := [name for name, param in params.items() if is_managed(param) and record_of(param)]:
        raise ValueError(
            f"These parameters belong to another model, which has stayed sharded after its run: {listed(taken, 3)}."
            " Pass `unshard_after_run=True` to that run's strategy, or build this model anew and load the weights from a checkpoint."
        )


def _sync_metric(
    group: ProcessGroup,
    sync: Callable[..., None],
    metric: Metric,
    dist_sync_fn: Callable[..., object] | None = None,
    process_group: ProcessGroup | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    sync(metric, dist_sync_fn, process_group or metric.process_group or group, *args, **kwargs)

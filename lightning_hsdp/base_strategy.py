"""What the strategies for the Trainer and for Fabric have in common."""

import copy
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, Protocol, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.amp import GradScaler
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from typing_extensions import Self

from lightning_hsdp.checkpoint.plugin import CheckpointPlugin
from lightning_hsdp.config.accelerate import accelerate_arguments
from lightning_hsdp.config.settings import Settings
from lightning_hsdp.engine.precision import ShardedPrecision
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.protocol.labels import BARRIER, BROADCASTING, GATHERING, REDUCING
from lightning_hsdp.job import Job
from lightning_hsdp.mesh.roles import ranks_per_batch
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.parallel import all_gather_with_gradient
from lightning_hsdp.support.messages import RIGHT_IMPORTS
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights.init.initialization import Initialization, building_on_host, empty_init_if

T = TypeVar("T")
# The modules that have `load_from_checkpoint`'s code. Fabric may load a LightningModule of either package.
_LOADING_MODULES = ("lightning.pytorch.core.saving", "pytorch_lightning.core.saving")


class PrecisionPlugin(Protocol):
    """A precision plugin of any Lightning package."""

    @property
    def precision(self) -> str: ...


class StrategyRegistry(Protocol):
    """The registry of strategy names of any Lightning package."""

    def __contains__(self, name: object, /) -> bool: ...

    def register(
        self, name: str, strategy: Callable[..., object], description: str, *, find_unused_parameters: bool = ...
    ) -> object: ...


class BasePrecision(ShardedPrecision):
    """Comes before Lightning's class among the bases of each ``HSDPPrecision``."""

    # The plugins of one Lightning package that an `HSDPPrecision` can take the place of.
    _REPLACEABLE: ClassVar[tuple[type, ...]]

    @classmethod
    def replacing(cls, plugin: PrecisionPlugin) -> Self:
        """The plugin itself if it has this class, or else one of this class with the same precision.

        Raises:
            TypeError: If it is none of Lightning's plain plugins, so that its behavior would be lost.
        """
        if isinstance(plugin, cls):
            return plugin
        if type(plugin) not in cls._REPLACEABLE:
            raise TypeError(
                f"The precision plugin must be one of Lightning's plain ones or derive from `HSDPPrecision`, but is a {type(plugin).__name__}. {RIGHT_IMPORTS}"
            )
        return cls(plugin.precision, cls._scaler_of(plugin))

    @staticmethod
    def _scaler_of(plugin: PrecisionPlugin) -> GradScaler | None:
        """The scaler to take over from a plugin that is replaced."""
        raise NotImplementedError


class BaseStrategy:
    """Comes before Lightning's class among the bases of each ``HSDPStrategy``.

    Each ``type: ignore`` is for a call of one of that class's methods.
    """

    settings: Settings
    initialization: Initialization
    # Properties of Lightning's class, with other types in each of its packages.
    root_device: Any
    checkpoint_io: Any
    _job: Job | None = None
    # The attributes that a copy leaves behind.
    _NOT_COPIED: ClassVar[tuple[str, ...]]
    # The launcher for a `start_method` other than "popen".
    _CHILD_LAUNCHER: ClassVar[type]

    def __init__(self, settings: Settings, **lightning_arguments: object) -> None:
        self.settings = settings
        self.initialization = Initialization(settings.param_init_fn, settings.pretrained)
        lightning_arguments.update(timeout=settings.timeout, process_group_backend=settings.process_group_backend)
        super().__init__(**lightning_arguments)

    @classmethod
    def from_accelerate(cls, path: str | os.PathLike[str] | None = None, **overrides: Any) -> Self:
        """Build the strategy that a configuration of Hugging Face Accelerate describes.

        Args:
            path: An Accelerate config file. Without one, Accelerate's environment variables are read.
            overrides: Arguments of ``HSDPStrategy``, which win over the configuration.
        """
        return cls(**accelerate_arguments(path, overrides))

    @classmethod
    def register_strategies(cls, strategy_registry: StrategyRegistry) -> None:
        """Register "hsdp" and its two ``find_unused_parameters`` names. Importing the package does this."""
        description = "Hybrid sharded data parallel training"
        if "hsdp" not in strategy_registry:
            strategy_registry.register("hsdp", cls, description=description)
            for flag in (True, False):
                strategy_registry.register(
                    f"hsdp_find_unused_parameters_{str(flag).lower()}",
                    cls,
                    description=f"{description} with `find_unused_parameters={flag}`",
                    find_unused_parameters=flag,
                )

    def __repr__(self) -> str:
        """Lightning shows this when it is given the strategy of another of its packages."""
        return f"<{type(self).__module__}.{type(self).__name__}. {RIGHT_IMPORTS}>"

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the options and the plugins, but no part in the job, whose groups and processes stay here."""
        state = {name: value for name, value in vars(self).items() if name not in self._NOT_COPIED}
        launcher = state.get("_launcher")
        if getattr(launcher, "procs", None):
            state["_launcher"] = copy.copy(launcher)
            state["_launcher"].procs = []
        return state

    @property
    def job(self) -> Job:
        """This rank's part in the latest run. It is not a stable interface."""
        if self._job is None:
            raise RuntimeError(
                "The mesh exists once the ranks run. Use it in `setup` or `configure_model`, or after `fabric.launch()`."
            )
        return self._job

    @property
    def topology(self) -> Topology:
        """The groups of ranks of the latest run, by role. It is not a stable interface."""
        return self.job.topology

    @property
    def device_mesh(self) -> DeviceMesh:
        """The mesh of all ranks, with the axes "replicate", "shard" and, if there is one, "tensor".

        It exists from ``setup_environment`` on: in ``setup`` and ``configure_model``, or after ``fabric.launch()``.
        """
        return self.topology.mesh

    @property
    def grad_norm(self) -> Tensor | None:
        """The global gradient norm at the latest optimizer step, before clipping. The same on all ranks.

        Under DiLoCo it is the mean of the replicas' norms, or with a delay this replica's.
        """
        return self._job.precision.grad_norm if self._job else None

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        """The arguments for a ``DistributedSampler``. Ranks that share a batch count as one, and get one seed."""
        by_rank = super().distributed_sampler_kwargs  # type: ignore[misc]
        size = ranks_per_batch(self.settings.mesh)
        arguments = {key: value // size for key, value in by_rank.items()}
        if size > 1 and self._job is not None:
            arguments["seed"] = self._job.sampler_seed
        return arguments

    def _plugin(self, storage_options: object = None) -> CheckpointPlugin:
        return CheckpointPlugin.of(self.checkpoint_io, self.settings.state_dict_type, storage_options)

    # Launching and setting up

    def _configure_launcher(self) -> None:
        super()._configure_launcher()  # type: ignore[misc]
        start_method = self.settings.start_method
        if start_method != "popen":
            self._launcher: Any = self._CHILD_LAUNCHER(self, start_method)
        is_interactive = hasattr(sys, "ps1") or sys.flags.interactive
        if self._launcher is not None and is_interactive and start_method != "fork":
            raise RuntimeError(
                f"`start_method` must be 'fork' in a notebook, but is {start_method!r}."
                " Use `strategy=HSDPStrategy(start_method='fork')`."
            )

    def _connect(self) -> None:
        """The end of ``setup_environment``, once this process knows its device and rank."""
        self._process_group_backend: str | None = self._get_process_group_backend()  # type: ignore[attr-defined]
        self._start_job()
        self.topology.touch_groups()

    def _start_job(self) -> None:
        """Set ``_job``, and install whatever tells the other ranks of a failure."""
        raise NotImplementedError

    @contextmanager
    def _building_model(
        self, empty_init: bool | None, in_dtype: Callable[[], AbstractContextManager[None]]
    ) -> Iterator[None]:
        """Around an ``init_module`` block, or ``configure_model``."""
        with Patches() as patches:
            for name in _LOADING_MODULES:
                if empty_init and name in sys.modules:
                    patches.wrap(sys.modules[name], "saving._load_state", _load_on_host)
            with self.initialization.building(), empty_init_if(empty_init), in_dtype():
                yield

    def on_exception(self, exception: BaseException) -> None:
        """Tell the other ranks of a failure, since they would otherwise wait for this one."""
        if self._job is not None:
            self._job.fail(exception)

    # Collectives. A host barrier comes before each, since a rank may still need the others for an all-gather.

    def _wait_for_all_ranks(self, label: str) -> bool:
        """Whether the collective may go ahead. After a failure, the other ranks may never come."""
        return self._job is None or self._job.barriers.wait_for_all(label)

    def _wait_before_reducing(self, value: object, group: ProcessGroup | None, label: str = REDUCING) -> bool:
        """The same, for a collective that may not be one of all ranks."""
        if not _is_world(group) or not isinstance(value, Tensor):
            return True
        return self._wait_for_all_ranks(label)

    def _reduction_group(self, group: ProcessGroup | None) -> ProcessGroup | None:
        """A reduction over all ranks takes one of the ranks that share a batch, so that it counts each batch once."""
        if self._job is not None and self.topology.shares_batches and _is_world(group):
            return self.topology.data_parallel.group
        return group

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Whether ``decision`` is true on all ranks, or with ``all=False`` on any. Every rank must call it."""
        if self._job is None or not self.topology.shares_batches:
            return super().reduce_boolean_decision(decision, all)  # type: ignore[misc]
        if not self._wait_for_all_ranks(REDUCING):
            return bool(decision)
        agree = agreements.on_every_rank if all else agreements.on_any_rank
        return agree(self.topology.world, bool(decision))

    def barrier(self, name: str | None = None) -> None:
        """Wait for all ranks. Meanwhile, this rank joins any all-gather that another one needs."""
        # After a save, only the hosts need to have arrived, and the device may go on copying.
        on_device = self.root_device.type != "cpu" and name != "Trainer.save_checkpoint"
        if self._wait_for_all_ranks(BARRIER) and dist.is_initialized() and on_device:
            dist.barrier(device_ids=[self.root_device.index] if dist.get_backend() != "gloo" else None)

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Return the object that rank ``src`` has given. Every rank must call it."""
        if not self._wait_for_all_ranks(BROADCASTING):
            return obj
        return super().broadcast(obj, src)  # type: ignore[misc]

    def all_gather(self, tensor: Tensor, group: ProcessGroup | None = None, sync_grads: bool = False) -> Tensor:
        """Stack the tensors of the ranks in ``group``, which by default has one rank for each batch.

        With ``sync_grads``, gradients flow back through the result.
        """
        self._wait_before_reducing(tensor, group, GATHERING)
        used = self._reduction_group(group)
        if sync_grads and used is not None and used is not group:  # Torch's backward on gloo takes only all ranks.
            return all_gather_with_gradient(tensor, used)
        return super().all_gather(tensor, used, sync_grads)  # type: ignore[misc]


def _is_world(group: ProcessGroup | None) -> bool:
    return group in (None, dist.group.WORLD)


def _load_on_host(original: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    with building_on_host():
        return original(*args, **kwargs)

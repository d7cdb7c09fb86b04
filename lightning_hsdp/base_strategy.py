"""What the strategies for the Trainer and for Fabric have in common."""

import copy
import os
import sys
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from typing_extensions import Self

from lightning_hsdp.checkpoint.plugin import CheckpointPlugin
from lightning_hsdp.config.accelerate import accelerate_arguments
from lightning_hsdp.config.settings import Settings
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.protocol.labels import BARRIER, BROADCASTING, GATHERING, REDUCING
from lightning_hsdp.job import Job
from lightning_hsdp.mesh.roles import ranks_per_batch
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.parallel import all_gather_with_gradient
from lightning_hsdp.support.messages import RIGHT_IMPORTS

T = TypeVar("T")


class BaseStrategy:
    """Comes before Lightning's class among the bases of each ``HSDPStrategy``."""

    settings: Settings
    root_device: Any
    checkpoint_io: Any
    _job: Job | None = None
    # The attributes that a copy leaves behind.
    _NOT_COPIED: tuple[str, ...]

    @classmethod
    def from_accelerate(cls, path: str | os.PathLike[str] | None = None, **overrides: Any) -> Self:
        """The strategy that an Accelerate config file describes, or with no path Accelerate's environment variables."""
        return cls(**accelerate_arguments(path, overrides))

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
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
        launcher: Any = state.get("_launcher")
        if getattr(launcher, "procs", None):
            state["_launcher"] = launcher = copy.copy(launcher)
            launcher.procs = []
        return state

    @property
    def job(self) -> Job:
        if self._job is None:
            raise RuntimeError(
                "The mesh exists once the ranks run. Use it in `setup` or `configure_model`, or after `fabric.launch()`."
            )
        return self._job

    @property
    def topology(self) -> Topology:
        return self.job.topology

    @property
    def device_mesh(self) -> DeviceMesh:
        """From ``setup_environment`` on. Its axes are "replicate", "shard" and, if there is one, "tensor"."""
        return self.topology.mesh

    @property
    def grad_norm(self) -> Tensor | None:
        """The global gradient norm at the latest optimizer step, before clipping. The same on all ranks.

        Under DiLoCo it is the mean of the replicas' norms, or with a delay this replica's.
        """
        return self._job.precision.grad_norm if self._job else None

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """How the data is to be split. The ranks of a tensor group count as one."""
        found, size = super().distributed_sampler_kwargs, ranks_per_batch(self.settings.mesh)  # type: ignore[misc]
        seed = {"seed": self._job.sampler_seed} if size > 1 and self._job is not None else {}
        return {**{key: value // size for key, value in found.items()}, **seed}

    def _plugin(self, storage_options: Any = None) -> CheckpointPlugin:
        return CheckpointPlugin.of(self.checkpoint_io, self.settings.state_dict_type, storage_options)

    def _check_start_method(self) -> None:
        if self.settings.start_method != "fork" and (hasattr(sys, "ps1") or sys.flags.interactive):
            raise RuntimeError(
                f"`start_method` must be 'fork' in a notebook, but is {self.settings.start_method!r}."
                " Use `strategy=HSDPStrategy(start_method='fork')`."
            )

    def on_exception(self, exception: BaseException) -> None:
        """Tell the other ranks, which would otherwise wait for this one."""
        if self._job is not None:
            self._job.fail(exception)

    # Before each collective the ranks meet, since one may still need the others for a forward.

    def _wait_for_all_ranks(self, label: str) -> bool:
        return self._job is None or self._job.barriers.wait_for_all(label)

    def _may_reduce(self, value: object, group: Any, label: str = REDUCING) -> bool:
        return group not in (None, dist.group.WORLD) or not isinstance(value, Tensor) or self._wait_for_all_ranks(label)

    def _reduction_group(self, group: Any) -> Any:
        """A reduction over all ranks takes one rank of each tensor group, so that it counts each batch once."""
        shares_batches = self._job is not None and self.topology.shares_batches
        return self.topology.data_parallel.group if shares_batches and group in (None, dist.group.WORLD) else group

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._job is None or not self.topology.shares_batches:
            return super().reduce_boolean_decision(decision, all)  # type: ignore[misc]
        if not self._wait_for_all_ranks(REDUCING):
            return bool(decision)
        agree = agreements.on_every_rank if all else agreements.on_any_rank
        return agree(self.topology.world, bool(decision))

    def barrier(self, name: str | None = None) -> None:
        # After a save, only the hosts need to have arrived, and the device may go on copying.
        on_device = self.root_device.type != "cpu" and name != "Trainer.save_checkpoint"
        if self._wait_for_all_ranks(BARRIER) and dist.is_initialized() and on_device:
            dist.barrier(device_ids=[self.root_device.index] if dist.get_backend() != "gloo" else None)

    def broadcast(self, obj: T, src: int = 0) -> T:
        return super().broadcast(obj, src) if self._wait_for_all_ranks(BROADCASTING) else obj  # type: ignore[misc]

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        self._may_reduce(tensor, group, GATHERING)
        if (
            sync_grads and (ours := self._reduction_group(group)) is not group
        ):  # Torch's backward on gloo takes only all ranks.
            return all_gather_with_gradient(tensor, ours)
        return super().all_gather(tensor, self._reduction_group(group), sync_grads)  # type: ignore[misc]

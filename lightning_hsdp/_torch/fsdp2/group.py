"""Our subclass of the group that FSDP2 keeps for a unit's parameters. It all-gathers, frees and reduces them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from typing_extensions import override

from lightning_hsdp._torch.autograd import in_transform


class UnitHooks:
    """Where FSDP2 calls the engine, in the order of a step. These do nothing, and `engine/unit_hooks.py` has the real ones."""

    def waiting_for_peers(self) -> AbstractContextManager[None]:
        """Around all that may wait for another rank."""
        return nullcontext()

    def before_all_gather(self) -> None:
        pass

    def reading_shards(self) -> AbstractContextManager[None]:
        """Around both halves of an all-gather: its start, and the copy out of its buffer."""
        return nullcontext()

    def joining_all_gather(self) -> AbstractContextManager[None]:
        """Around an all-gather that only another rank needs, and which overwrites this one's gathered copies."""
        return nullcontext()

    def after_all_gather(self) -> None:
        """The gathered copies have their values."""

    def before_forward(self) -> None:
        pass

    def after_forward(self) -> None:
        """The weights have not been freed yet."""

    def before_reshard(self) -> None:
        pass

    def reduce_gradients(self) -> None:
        """In place of FSDP2's reduction, which `HSDPParamGroup.reduce_scatter` runs."""


class HSDPParamGroup(FSDPParamGroup):
    hooks = UnitHooks()
    # Whether it is not resharded after a forward, as when that has edited a weight and the ranks have yet to merge that.
    stays_unsharded = False
    # Whether a gradient stays in float32 although its weight is gathered in half.
    keeps_gradient_dtypes = False

    @override
    def unshard(self, async_op: bool = False) -> None:
        if self.is_unsharded or self._all_gather_result is not None:
            return
        with self.hooks.waiting_for_peers(), _outside_inference_mode():
            self.hooks.before_all_gather()
            with self.hooks.reading_shards():
                super().unshard(async_op)

    @override
    def wait_for_unshard(self) -> None:
        if self._all_gather_result is None:
            return
        with self.hooks.waiting_for_peers(), _outside_inference_mode(), self.hooks.reading_shards():
            super().wait_for_unshard()

    @override
    def _to_unsharded(self) -> None:
        self.hooks.after_all_gather()
        super()._to_unsharded()

    @override
    def _register_post_backward_hook(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        """A hook on the inputs would rebuild the dicts and lists that a unit is given. See `Unit.end_backward`."""
        self.hooks.before_forward()
        return args, kwargs

    def _set_unsharded_grad_dtypes(self) -> None:
        """From torch 2.16, FSDP2 would leave a half copy's gradient in half, and add its uses up so. DDP does not."""
        if not self.keeps_gradient_dtypes:
            super()._set_unsharded_grad_dtypes()  # type: ignore[misc]

    @override
    def post_forward(self, module: nn.Module, input: object, output: object) -> object:
        self.hooks.after_forward()
        return super().post_forward(module, input, output)

    @override
    def _record_post_forward(self) -> None:
        """A backward prefetches in the order that all ranks have agreed on. See `add_to_prefetch_order`."""

    @override
    def reshard(self) -> None:
        if not self.stays_unsharded:
            super().reshard()

    @override
    def _to_sharded(self) -> None:
        if self.is_unsharded:
            self.hooks.before_reshard()
        super()._to_sharded()

    @override
    @torch.compiler.disable
    def post_backward(self, *unused: object) -> None:
        self.hooks.reduce_gradients()

    def reduce_scatter(self) -> None:
        """FSDP2's own reduction. It reshards too, and with a replicate axis all-reduces the result."""
        super().post_backward()

    def add_to_prefetch_order(self) -> None:
        super()._record_post_forward()

    def join_all_gather(self) -> None:
        """Take part in an all-gather that another rank needs, and end up as before."""
        self.wait_for_unshard()
        was_unsharded = self.is_unsharded
        stays_unsharded = self.stays_unsharded
        with self.hooks.joining_all_gather():
            self._to_sharded()
            # An idle group gathers on the current stream, behind any kernel that still reads the old copy.
            with self.use_training_state(TrainingState.IDLE), torch.inference_mode(False), torch.no_grad():
                super().unshard()
                self.wait_for_unshard()
        self.stays_unsharded = stays_unsharded
        if not was_unsharded:
            self._to_sharded()


def _outside_inference_mode() -> AbstractContextManager[None]:
    """Buffers that are made in inference mode could never train, or be written by gloo's threads.

    Those made inside a transform of ``torch.func`` would be wrappers without memory.
    """
    return _making_plain_tensors() if torch.is_inference_mode_enabled() or in_transform() else nullcontext()


@contextmanager
def _making_plain_tensors() -> Iterator[None]:
    with torch._C._DisableFuncTorch(), torch.inference_mode(False), torch.no_grad():
        yield

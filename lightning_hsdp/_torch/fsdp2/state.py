"""Our subclass of the state that FSDP2 keeps for a unit."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from typing_extensions import override

from lightning_hsdp._torch.tensors import own_grad, set_own_grad


class HSDPState(FSDPState):
    """It leaves the start of a unit's backward to the engine."""

    # Entered while the root waits for the last reductions. `Monitor` times that.
    waiting_for_peers: Callable[[], AbstractContextManager[None]] = nullcontext

    @override
    def _register_pre_backward_hook(self, output: object) -> object:
        """A hook on the outputs would miss whatever leaves a unit in another way. See `Unit.begin_backward`."""
        return output

    @override
    @torch.compiler.disable
    def _root_post_backward_final_callback(self) -> None:
        with self.waiting_for_peers():
            super()._root_post_backward_final_callback()

    def forget_pass(self, reset_iter_state: Callable[[], None] | None) -> None:
        """On the root: drop what an unfinished forward or backward has left. Torch can do that from 2.13."""
        states = self._state_ctx.all_states
        if reset_iter_state is not None:
            groups = [state._fsdp_param_group for state in states]
            shards = [param.sharded_param for group in groups if group for param in group.fsdp_params]
            grads = list(map(own_grad, shards))
            reset_iter_state()
            for shard, grad in zip(shards, grads, strict=True):  # From 2.15 it clears them, and DDP leaves them.
                set_own_grad(shard, grad)
            return
        self._state_ctx.iter_forward_root = None
        self._state_ctx.post_backward_final_callback_queued = False
        self._comm_ctx.post_forward_order.clear()
        for state in states:
            state._training_state = TrainingState.IDLE
            if group := state._fsdp_param_group:
                group._training_state = TrainingState.IDLE
                group.finalize_backward()
                group._to_sharded()

"""What FSDP2 keeps about one parameter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hsdp._torch.dtensor import layout_of
from lightning_hsdp._torch.fsdp2.modules import state_of
from lightning_hsdp._torch.identity import trade
from lightning_hsdp._torch.tensors import own_data, own_grad, set_own_data, set_own_grad, without_overrides
from lightning_hsdp.support.patches import Patches


class ShardedParameter:
    """One parameter of a unit: the shard that the optimizer sees and the gathered copy that autograd sees."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        # Up to 2.13, a gradient in another dtype than its parameter has a slot of its own.
        self._has_slot = "unsharded_accumulated_grad" in vars(inner)

    @property
    def shard(self) -> Any:
        """A parameter that is a ``DTensor``."""
        return self._inner.sharded_param

    @shard.setter
    def shard(self, shard: Any) -> None:
        self._inner.sharded_param = shard

    @property
    def gathered(self) -> nn.Parameter | None:
        """None until the unit is first gathered. Its storage is empty while the unit is sharded."""
        return getattr(self._inner, "_unsharded_param", None)

    def has_gathered_grad(self) -> bool:
        if (gathered := getattr(self._inner, "_unsharded_param", None)) is not None and own_grad(gathered) is not None:
            return True
        return self._has_slot and self._inner.unsharded_accumulated_grad is not None

    def take_gathered_grad(self) -> Tensor | None:
        if (gathered := self.gathered) is None:
            return None
        grad = own_grad(gathered)
        set_own_grad(gathered, None)
        if self._has_slot and (earlier := self._inner.unsharded_accumulated_grad) is not None:
            self._inner.unsharded_accumulated_grad = None
            return earlier if grad is None else earlier.add_(grad)
        return grad

    def put_gathered_grad(self, grad: Tensor) -> None:
        if self._has_slot:
            self._inner.unsharded_accumulated_grad = grad
        else:
            self._inner.unsharded_param.grad_dtype = grad.dtype
            set_own_grad(self._inner.unsharded_param, grad)

    def after_conversion(self, callback: Callable[[], None], patches: Patches) -> None:
        """Call ``callback`` after each ``to()`` and ``load_state_dict`` of its unit."""
        patches.after(self._inner, "FSDPParam.reset_sharded_param", callback)

    def follow_shard(self) -> None:
        """If its module holds the shard, gather from the memory that the shard has now."""
        info = self._inner._module_info
        if info.module._parameters.get(info.param_name) is self.shard:
            with torch.no_grad():
                self._inner.reset_sharded_param()

    def leave_modules_alone(self, patches: Patches) -> None:
        """FSDP2 would give them the gathered copy and the shard in turn."""
        patches.replace(self._inner, "FSDPParam._setattr_on_modules", lambda _: None)

    def trade_objects(self, public: Any) -> bool:
        """Let the shard and the gathered copy each go on in the other's object. Returns whether that was possible."""
        inner = self._inner
        if not trade(public, inner._unsharded_param if public is inner.sharded_param else inner.sharded_param):
            return False
        inner.sharded_param, inner._unsharded_param = inner._unsharded_param, inner.sharded_param
        return True

    def replace_in_modules(self, old: Any, new: Any) -> None:
        """Only where they hold ``old``, and not a tensor of ``functional_call``'s."""
        info = self._inner._module_info
        places = [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]
        for module, name in places:
            if module._parameters.get(name) is not old:
                continue
            if type(module).__setattr__ is nn.Module.__setattr__:
                module._parameters[name] = new
            else:  # A class such as an RNN's keeps a list of its weights.
                setattr(module, name, new)

    def gather_into(self, receive: Callable[[Tensor | None], None], patches: Patches) -> None:
        """Its modules keep the shard. ``receive`` gets the gathered copy, and None when that is freed."""
        inner = self._inner
        patches.replace(inner, "FSDPParam._setattr_on_modules", lambda p: receive(None if p is self.shard else p))

    def describe_as(self, shard: Any) -> None:
        """Replace the shard by one with the same memory, which may belong to a larger tensor on more axes."""
        inner = self._inner
        inner.sharded_param = nn.Parameter(shard, inner.sharded_param.requires_grad)
        inner._sharding_spec = layout_of(shard)[1]
        inner._setattr_on_modules(inner.sharded_param)

    @property
    def _outputs(self) -> list[Tensor]:
        """FSDP2's live list of the tensors that own the gathered copy's memory."""
        return self._inner._unsharded_inner_tensors or self._inner.all_gather_outputs

    def own_tensors(self) -> list[Tensor]:
        """Those of FSDP2's that are over the gathered copy's memory, or will be after `trade_objects`."""
        return [self._inner._unsharded_param, self._inner.sharded_param, *self._outputs]

    def return_to_own_memory(self) -> None:
        """With the values that it has now."""
        gathered = self._inner._unsharded_param
        outputs = self._outputs
        with torch.inference_mode(False), without_overrides():
            own = own_data(outputs[0]).as_strided(self._inner._orig_size, self._inner._contiguous_orig_stride)
            set_own_data(gathered, own.copy_(own_data(gathered)))

    def leave_memory_to_views(self) -> None:
        """Give the gathered copy other memory, without values, for FSDP2 to free."""
        gathered = self._inner._unsharded_param
        outputs = self._outputs
        with torch.inference_mode(False), without_overrides():
            outputs[0] = torch.empty_like(outputs[0])
            set_own_data(gathered, outputs[0].as_strided(gathered.shape, gathered.stride()))

    def allocate(self) -> None:
        """While its unit is sharded, give the gathered copy and its views memory without values."""
        self._outputs[0].untyped_storage().resize_(self._outputs[0].nbytes)

    def free(self) -> None:
        self._outputs[0].untyped_storage().resize_(0)

    def gather_in(self, dtype: torch.dtype | None, patches: Patches) -> None:
        """Whatever its unit's policy is. None gathers it as it is stored."""
        inner = self._inner
        inner.param_dtype = dtype
        patches.after(inner, "FSDPParam.init_dtype_attrs", lambda: setattr(inner, "param_dtype", dtype))

    def round_after_gather(self, patches: Patches) -> None:
        """While it is sharded: from now on, gather it as it is stored, and round that into the gathered copy."""
        inner = self._inner
        inner._unsharded_inner_tensors, inner.all_gather_outputs = inner.all_gather_outputs, []  # Both are freed.

        def fill() -> None:
            rounded = inner._unsharded_inner_tensors[0]
            rounded.untyped_storage().resize_(rounded.nbytes)
            own_data(rounded).copy_(inner.all_gather_outputs[0])

        self.gather_in(None, patches)
        patches.after(inner, "FSDPParam.init_unsharded_param", fill)

    def unrounded(self) -> Tensor:
        """After `round_after_gather`, the values that the latest gather has brought."""
        shape = self._inner._unsharded_param.shape
        return self._inner.all_gather_outputs[0][: shape.numel()].view(shape)


def parameters_of(module: Any) -> list[ShardedParameter]:
    """Those that it has as a unit."""
    group = getattr(state_of(module), "_fsdp_param_group", None)
    return [ShardedParameter(inner) for inner in group.fsdp_params] if group else []

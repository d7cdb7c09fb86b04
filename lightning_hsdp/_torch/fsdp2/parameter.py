"""Our subclass of what FSDP2 keeps about one parameter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor
from typing_extensions import override

from lightning_hsdp._torch.dtensor import local_and_spec
from lightning_hsdp._torch.fsdp2.modules import state_of
from lightning_hsdp._torch.identity import swap_contents
from lightning_hsdp._torch.tensors import own_data, own_grad, set_own_data, set_own_grad, without_overrides_or_modes


class HSDPParam(FSDPParam):
    """One parameter of a unit: the shard that the optimizer sees and the gathered copy that autograd sees."""

    # Called after each `to()` and `load_state_dict` of its unit, which give the shard the insides of a new tensor.
    after_conversion: Callable[[], None] | None = None
    # Gets the gathered copy, and None when that is freed. FSDP2 then no longer gives the modules another object.
    receive_copy: Callable[[Tensor | None], None] | None = None
    # Whether `gather_in` has chosen its dtype, where FSDP2 has one for the whole unit.
    has_own_dtype = False
    # Whether it is gathered as it is stored, and then rounded into the gathered copy.
    rounds_after_gather = False

    @override
    def reset_sharded_param(self) -> None:
        super().reset_sharded_param()
        if self.after_conversion is not None:
            self.after_conversion()

    @override
    def _setattr_on_modules(self, param: nn.Parameter) -> None:
        if self.receive_copy is None:
            super()._setattr_on_modules(param)
        else:
            self.receive_copy(None if param is self.sharded_param else param)

    @override
    def init_dtype_attrs(self, *args: Any, **kwargs: Any) -> None:
        chosen = getattr(self, "param_dtype", None)
        super().init_dtype_attrs(*args, **kwargs)
        if self.has_own_dtype:
            self.param_dtype = chosen

    @override
    def init_unsharded_param(self) -> None:
        super().init_unsharded_param()
        if self.rounds_after_gather:
            rounded = self._unsharded_inner_tensors[0]
            rounded.untyped_storage().resize_(rounded.nbytes)
            own_data(rounded).copy_(self.all_gather_outputs[0])

    @property
    def _has_slot(self) -> bool:
        """Up to torch 2.13, a gradient in another dtype than its parameter has a slot of its own."""
        return "unsharded_accumulated_grad" in self.__dict__

    @property
    def shard(self) -> Any:
        """A parameter that is a ``DTensor``."""
        return self.sharded_param

    @shard.setter
    def shard(self, shard: Any) -> None:
        self.sharded_param = shard

    @property
    def gathered(self) -> nn.Parameter | None:
        """None until the unit is first gathered. Its storage is empty while the unit is sharded."""
        return getattr(self, "_unsharded_param", None)

    @property
    def has_gathered_memory(self) -> bool:
        return self.gathered is not None and self._outputs[0].untyped_storage().nbytes() > 0

    def has_gathered_grad(self) -> bool:
        if (gathered := getattr(self, "_unsharded_param", None)) is not None and own_grad(gathered) is not None:
            return True
        return self._has_slot and self.unsharded_accumulated_grad is not None

    def take_gathered_grad(self) -> Tensor | None:
        if (gathered := self.gathered) is None:
            return None
        grad = own_grad(gathered)
        set_own_grad(gathered, None)
        if self._has_slot and (earlier := self.unsharded_accumulated_grad) is not None:
            self.unsharded_accumulated_grad = None
            return earlier if grad is None else earlier.add_(grad)
        return grad

    def put_gathered_grad(self, grad: Tensor) -> None:
        if self._has_slot:
            self.unsharded_accumulated_grad = grad
        else:
            self.unsharded_param.grad_dtype = grad.dtype
            set_own_grad(self.unsharded_param, grad)

    def follow_shard(self) -> None:
        """If its module holds the shard, gather from the memory that the shard has now."""
        info = self._module_info
        if info.module._parameters.get(info.param_name) is self.shard:
            with torch.no_grad():
                self.reset_sharded_param()

    def swap_contents(self, public: Tensor) -> bool:
        """Let the shard and the gathered copy each go on in the other's object. Returns whether that was possible."""
        if not swap_contents(public, self._unsharded_param if public is self.sharded_param else self.sharded_param):
            return False
        self.sharded_param, self._unsharded_param = self._unsharded_param, self.sharded_param
        return True

    def replace_in_modules(self, old: Tensor | None, new: nn.Parameter | None) -> None:
        """Only where they hold ``old``, and not a tensor of ``functional_call``'s."""
        info = self._module_info
        places = [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]
        for module, name in places:
            if module._parameters.get(name) is not old:
                continue
            if type(module).__setattr__ is nn.Module.__setattr__:
                module._parameters[name] = new
            else:  # A class such as an RNN's keeps a list of its weights.
                setattr(module, name, new)

    def describe_as(self, shard: DTensor) -> None:
        """Replace the shard by one with the same memory, which may belong to a larger tensor on more axes."""
        self.sharded_param = nn.Parameter(shard, self.sharded_param.requires_grad)
        self._sharding_spec = local_and_spec(shard)[1]
        self._setattr_on_modules(self.sharded_param)

    @property
    def _outputs(self) -> list[Tensor]:
        """FSDP2's live list of the tensors that own the gathered copy's memory."""
        return self._unsharded_inner_tensors or self.all_gather_outputs

    def own_tensors(self) -> list[Tensor]:
        """Those of FSDP2's that are over the gathered copy's memory, or will be after `swap_contents`."""
        return [self._unsharded_param, self.sharded_param, *self._outputs]

    def return_to_own_memory(self) -> None:
        """With the values that it has now."""
        gathered = self._unsharded_param
        outputs = self._outputs
        with torch.inference_mode(False), without_overrides_or_modes():
            own = own_data(outputs[0]).as_strided(self._orig_size, self._contiguous_orig_stride)
            set_own_data(gathered, own.copy_(own_data(gathered)))

    def leave_memory_to_views(self) -> None:
        """Give the gathered copy other memory, without values, for FSDP2 to free."""
        gathered = self._unsharded_param
        outputs = self._outputs
        with torch.inference_mode(False), without_overrides_or_modes():
            outputs[0] = torch.empty_like(outputs[0])
            set_own_data(gathered, outputs[0].as_strided(gathered.shape, gathered.stride()))

    def allocate(self) -> None:
        """While its unit is sharded, give the gathered copy and its views memory without values."""
        self._outputs[0].untyped_storage().resize_(self._outputs[0].nbytes)

    def free(self) -> None:
        self._outputs[0].untyped_storage().resize_(0)

    def gather_in(self, dtype: torch.dtype | None) -> None:
        """Whatever its unit's policy is. None gathers it as it is stored."""
        self.param_dtype = dtype
        self.has_own_dtype = True

    def round_after_gather(self) -> None:
        """While it is sharded: from now on, gather it as it is stored, and round that into the gathered copy."""
        self._unsharded_inner_tensors = self.all_gather_outputs  # FSDP2 frees both lists.
        self.all_gather_outputs = []
        self.gather_in(None)
        self.rounds_after_gather = True

    def unrounded(self) -> Tensor:
        """After `round_after_gather`, the values that the latest gather has brought."""
        shape = self._unsharded_param.shape
        return self.all_gather_outputs[0][: shape.numel()].view(shape)


def parameters_of(module: nn.Module) -> list[HSDPParam]:
    """Those that it has as a unit. From now on they have our class."""
    group = getattr(state_of(module), "_fsdp_param_group", None)
    params = list(group.fsdp_params) if group else []
    for param in params:
        param.__class__ = HSDPParam
    return params

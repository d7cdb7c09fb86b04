"""The hooks that user code registers for a sharded parameter's gradient."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_hsdp._torch.autograd import gradient_hooks
from lightning_hsdp._torch.tensors import without_overrides
from lightning_hsdp.weights.slots import HOOKS

if TYPE_CHECKING:
    from lightning_hsdp.engine.proxy.parameters import ParameterRecord

GradientHook = Callable[[Tensor], Tensor | None]


class GradientHooks:
    """As under DDP, hooks get this rank's full gradient, in the stored dtype, before it is averaged.

    So they run from one hook on the gathered copy. They are kept among the parameter's attributes, which outlast sharding.
    """

    def __init__(self, parameter: "ParameterRecord") -> None:
        self._parameter = parameter
        self._is_attached = False
        # Whether there are any, including those for after accumulation. They may read a sharded tensor during backward.
        self.exist = bool(gradient_hooks(parameter.shard)[1] or parameter.attributes.get(HOOKS))

    def add(self, hook: GradientHook) -> RemovableHandle:
        hooks = self._parameter.attributes.setdefault(HOOKS, OrderedDict())
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        self.exist = True
        self.attach()
        return handle

    @property
    def need_full_gradient(self) -> bool:
        """Whether they need the slices of the other ranks along the tensor axis."""
        return self._parameter.is_split and HOOKS in self._parameter.attributes

    def attach_for_peers(self) -> None:
        """Another rank of the tensor group has hooks, and needs this rank's slice of the gradient for them."""
        self._parameter.attributes.setdefault(HOOKS, OrderedDict())
        self.attach()

    def attach(self) -> None:
        """Register on the gathered copy, once there are both a copy and hooks."""
        gathered = self._parameter.gathered
        if gathered is None or self._is_attached or HOOKS not in self._parameter.attributes:
            return
        self._is_attached = True
        with without_overrides():
            requires_grad = gathered.requires_grad
            Tensor.requires_grad_(gathered)  # Torch refuses a hook on a frozen parameter, which may thaw later.
            Tensor.register_hook(gathered, self._run)
            Tensor.requires_grad_(gathered, requires_grad)

    def _run(self, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        parameter = self._parameter
        full = parameter.full_gradient(grad.to(parameter.local_shard.dtype))
        for hook in list(parameter.attributes[HOOKS].values()):
            replacement = hook(full)
            if replacement is not None:
                full = replacement
        return full[parameter.box].to(grad.dtype)

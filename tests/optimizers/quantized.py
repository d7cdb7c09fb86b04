"""An optimizer that keeps its state as torchao's do, in a tensor class that knows only a few operators."""

import torch
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import local as part_of
from lightning_hsdp.mesh.placement import with_part


class Halved(torch.Tensor):
    def __new__(cls, stored):
        return torch.Tensor._make_wrapper_subclass(cls, stored.shape, dtype=torch.float32, device=stored.device)

    def __init__(self, stored):
        self.stored = stored

    def __tensor_flatten__(self):
        return ["stored"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Halved(inner["stored"])

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.copy_.default:
            func(*(getattr(each, "stored", each) for each in args))
            return args[0]
        if func in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default):
            return Halved(
                args[0].stored.to((kwargs or {}).get("device"), copy=func is not torch.ops.aten.detach.default)
            )
        raise NotImplementedError(func)


torch.serialization.add_safe_globals([Halved])


class HalvedMomentum(torch.optim.Optimizer):
    def __init__(self, params, lr, eps):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            closure()
        for param in (param for param in self.param_groups[0]["params"] if param.grad is not None):
            state, grad = self.state[param], part_of(param.grad)
            if not state:
                state["sum"] = Halved(torch.zeros_like(grad, dtype=torch.float16))
                if isinstance(param, DTensor):
                    state["sum"] = with_part(param, state["sum"])
            total = torch.empty_like(grad).copy_(part_of(state["sum"])).mul_(0.9).add_(grad)
            part_of(state["sum"]).copy_(total)
            part_of(param).sub_(total, alpha=self.param_groups[0]["lr"])

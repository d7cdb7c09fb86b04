"""Finding what the package has put into other libraries. This file must not import the package."""

import functools
import gc
import os
import sys
import types
import warnings

LIBRARIES = ("torch", "lightning", "torchmetrics")


def _is_ours(value, depth=0):
    if type(value) is types.FunctionType:
        wrapped = vars(value).get("__wrapped__")  # As by `torch.compiler.disable`.
        return value.__globals__.get("__name__", "").startswith("lightning_hsdp") or _is_ours(wrapped, depth + 1)
    if type(value) in (property, functools.partial, types.MethodType):
        return any(_is_ours(getattr(value, name, None), depth + 1) for name in ("fget", "func", "__func__"))
    if type(value).__name__ in ("list", "set", "dict", "OrderedDict") and depth == 0:
        members = [*value, *(value.values() if isinstance(value, dict) else ())]
        return any(_is_ours(member, 1) for member in members)
    owner = value if issubclass(type(value), type) else type(value)
    return str(vars(owner).get("__module__")).startswith("lightning_hsdp")


def traces():
    """Each attribute of a module or class, as "owner.name", that holds code of the package or a table with some."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in LIBRARIES]
    owners = {id(module): module for module in (*modules, gc, os, sys) if type(module) is types.ModuleType}
    owners |= {
        id(each): each
        for module in owners.values()
        for each in vars(module).values()
        if type(each) is not types.ModuleType and issubclass(type(each), type)
    }
    found = {
        f"{owner.__name__.rpartition('.')[2]}.{name}"
        for owner in owners.values()
        for name, value in list(vars(owner).items())
        if _is_ours(value) and name not in ("last_value", "last_type")
    }
    return found | _in_torchs_objects()


def _in_torchs_objects():
    import torch
    from torch.distributed.tensor import DTensor

    tables = {
        "config.nontraceable_tensor_subclasses": torch._dynamo.config.nontraceable_tensor_subclasses,
        "aten._local_scalar_dense": DTensor._op_dispatcher._custom_op_handlers,
        "flex_attention.py_impl": torch.ops.higher_order.flex_attention.python_key_table,
    }
    found = {name for name, table in tables.items() if _is_ours(table)}
    if torch._C._dispatch_has_kernel_for_dispatch_key("_c10d_functional::all_reduce", "BackendSelect"):
        found.add("_c10d_functional.collectives")
    return found


def import_the_package():
    """In a new interpreter: prints what that leaves, and whether the warning filters have changed."""
    import lightning  # noqa: F401
    import torch
    import torch._dynamo
    import torch.distributed.checkpoint

    filters = list(warnings.filters)
    __import__("lightning_hsdp")
    layer = torch.nn.Linear(2, 2)
    layer.load_state_dict(layer.state_dict())
    print(
        "Traces:",
        sorted(traces()),
        filters == warnings.filters,
        vars(layer).keys() == vars(torch.nn.Linear(2, 2)).keys(),
    )

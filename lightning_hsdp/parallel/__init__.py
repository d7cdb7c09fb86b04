"""Splitting layers, and their activations, between the ranks that share a batch.

Other layers of the package import only the names below. `model.py` has what sharding and the engine ask of a model's
split layers, `checks.py` has what the ranks compare in a step, and `tensor/` is the one kind of split so far.
"""

from lightning_hsdp.parallel.checks import SameBatchChecks
from lightning_hsdp.parallel.inputs import SameBatchInputs
from lightning_hsdp.parallel.model import ParallelLayers, fsdp_mesh, parameter_mesh, undo_splits_by_hand
from lightning_hsdp.parallel.tensor.activations import SplitTensor
from lightning_hsdp.parallel.tensor.axis import Axis, all_gather_with_gradient, join_slices, unsplit
from lightning_hsdp.parallel.tensor.by_hand import is_split_by_hand, watch_splits_by_hand
from lightning_hsdp.parallel.tensor.layers import Layer
from lightning_hsdp.parallel.tensor.plan import check_plan

__all__ = [
    "Axis",
    "Layer",
    "ParallelLayers",
    "SameBatchChecks",
    "SameBatchInputs",
    "SplitTensor",
    "all_gather_with_gradient",
    "check_plan",
    "fsdp_mesh",
    "is_split_by_hand",
    "join_slices",
    "parameter_mesh",
    "undo_splits_by_hand",
    "unsplit",
    "watch_splits_by_hand",
]

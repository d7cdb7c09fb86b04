"""What a plan holds. `lightning-hsdp plan --json` prints exactly this, so the keys are public."""

from typing import TypedDict


class MemoryBytes(TypedDict):
    """What one rank holds. ``peak`` is less than the sum, because the parts are not largest at once."""

    parameters: int
    gradients: int
    optimizer: int
    gathered: int
    activations: int
    peak: int


class TrafficBytes(TypedDict):
    """What one node's ranks send in an optimizer step."""

    inside_node: int
    between_nodes: int


class MeshOption(TypedDict):
    """The estimate for one mesh."""

    shard_size: int
    replicate_size: int
    tensor_parallel_size: int
    memory: MemoryBytes
    traffic: TrafficBytes
    optimizer_operations: int
    link_seconds: float | None
    fits: bool


class TensorMeshOption(MeshOption):
    """The estimate for a mesh with a tensor axis."""

    # Whether its shard size is the one to choose for its tensor size.
    is_best: bool


class LinkAdvice(TypedDict):
    """A ``replica_sync`` mode for the link, as it is written in YAML, and the times that it follows from."""

    gradient_seconds: float
    step_seconds: float
    recommended: str | dict[str, int | str] | None


class OptimizerSummary(TypedDict):
    name: str
    layout: str | None


class TrainerArguments(TypedDict):
    num_nodes: int
    devices: int
    precision: str
    accumulate_grad_batches: int


class PlanReport(TrainerArguments):
    parameters: int
    units: int
    optimizers: list[OptimizerSummary]
    options: list[MeshOption]
    tensor_options: list[TensorMeshOption]
    counts_activations: bool
    # The shard size. This and ``yaml`` are None if nothing fits.
    recommended: int | None
    recommended_tensor_parallel_size: int
    replica_sync: LinkAdvice | None
    yaml: str | None
    notes: list[str]

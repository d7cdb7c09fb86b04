"""A plan: the estimate for each shard size and tensor size, and the one to choose."""

from contextlib import suppress
from dataclasses import asdict, replace

import yaml
from torch import nn

from lightning_hsdp.config.settings import MeshRequest, ShardingOptions
from lightning_hsdp.mesh.axes import divisors, mesh_shape
from lightning_hsdp.parallel import ParallelLayers
from lightning_hsdp.planning.activations import Activations, CountingAxis, measure
from lightning_hsdp.planning.estimate import Estimate
from lightning_hsdp.planning.inputs import (
    ConfiguredModel,
    PlanFlags,
    sharding_options,
    trainer_arguments,
    uses_gloo,
    wanted_tensor_size,
)
from lightning_hsdp.planning.link import advise
from lightning_hsdp.planning.optimizers import Needs, find_optimizers, needs_of
from lightning_hsdp.planning.report import MeshOption, PlanReport, TrainerArguments
from lightning_hsdp.planning.weights import Weight, weights_by_unit
from lightning_hsdp.replica_sync.diloco import DiLoCo
from lightning_hsdp.sharding.half import gathered_in_half
from lightning_hsdp.sharding.units import UnitPlan, plan_units, select
from lightning_hsdp.support.messages import size_text

# The rest of a device is for the CUDA context, NCCL's buffers and fragmentation.
_USABLE = 0.9


def make_plan(configured: ConfiguredModel, flags: PlanFlags) -> PlanReport:
    """Estimates every possible mesh and recommends one. Measuring activations uses the model up."""
    model = configured.model
    trainer = trainer_arguments(configured, flags)
    nodes = trainer["num_nodes"]
    devices = trainer["devices"]
    sharding = sharding_options(configured, flags, trainer["precision"])
    gloo = uses_gloo(configured, flags)
    unit_plan = plan_units(model, sharding)
    parameters = sum(param.numel() for param in model.parameters())

    # These, and the dictionaries below, are by the size of the tensor axis.
    wanted = wanted_tensor_size(configured, flags)
    splits = _splits(configured, wanted, nodes, devices)
    weights = {size: weights_by_unit(unit_plan, sharding, split) for size, split in splits.items()}
    found, about_optimizer = find_optimizers(model, flags.optimizer, configured.optimizer)
    optimizers = needs_of(found, _flat(weights[1]), configured.settings.optimizer_layout)

    runs = {}
    rows = {}
    about_activations = []
    for size, units in weights.items():
        activations, about = _activations(model, unit_plan, sharding, flags.batch_shape, not gloo, splits[size])
        about_activations.append(about)
        needs = [each.for_weights(_flat(units)) for each in optimizers]
        micro_batches = trainer["accumulate_grad_batches"]
        runs[size] = Estimate(units, sharding, nodes, devices, micro_batches, needs, activations, gloo, size)
        rows[size] = [_row(runs[size], shards, flags) for shards in divisors(nodes * devices // size)]
    choices = {size: _recommend(each, devices) for size, each in rows.items()}
    # A tensor axis also divides the global batch, so it is chosen only if it is asked for, or if nothing else fits.
    tensor_size = wanted if wanted > 1 else next((size for size, shards in choices.items() if shards), 1)
    run = runs[tensor_size]
    best = choices[tensor_size]
    advice, about_link = advise(run, best, flags.link, flags.step_time) if best else (None, [])

    notes = [
        "Parameters, gradients and the optimizer's state are counted. Gathered units and the peak are estimated.",
        *(_about_optimizer(needs, best or devices) for needs in run.optimizers),
        *about_optimizer,
        f"Left out: the CUDA context, NCCL's buffers and fragmentation ({1 - _USABLE:.0%} of the memory is set aside).",
        "Traffic assumes ring collectives, without packet headers. Link time is not overlapped with compute.",
        *about_link,
        *dict.fromkeys(about_activations),
    ]
    if len(runs) > 1:
        notes.append("The ranks of a tensor group share one batch, so a step has fewer samples by that factor.")
    notes += configured.notes
    notes += _about_host_memory(run, best)
    return {
        "parameters": parameters,
        "units": len(unit_plan.units),
        **trainer,
        "optimizers": [{"name": needs.name, "layout": needs.layout} for needs in optimizers],
        "options": rows[1],
        "tensor_options": [
            {**row, "is_best": row["shard_size"] == choices[size]} for size in rows if size > 1 for row in rows[size]
        ],
        "counts_activations": bool(run.activations.method),
        "recommended": best,
        "recommended_tensor_parallel_size": tensor_size,
        "replica_sync": advice,
        "yaml": _yaml(trainer, configured, sharding, best, tensor_size) if best else None,
        "notes": notes,
    }


def _flat(units: list[list[Weight]]) -> list[Weight]:
    return [weight for unit in units for weight in unit]


def _splits(configured: ConfiguredModel, wanted: int, nodes: int, devices: int) -> dict[int, ParallelLayers]:
    """The split layers for size 1, and for the ``wanted`` size or else each inside a node that the model allows."""
    mesh_shape(MeshRequest(None, None, tensor_size=wanted), nodes * devices, devices)  # It refuses an impossible size.
    plan = configured.settings.sharding.tensor_plan or "auto"
    found = {1: ParallelLayers(configured.model, None, CountingAxis(None, 1, 0), None)}
    if isinstance(plan, dict) and not all(isinstance(style, str) for style in plan.values()):
        raise ValueError("`plan` can count only the styles that have names, but `tensor_parallel_plan` has torch's.")

    def split(size: int) -> ParallelLayers:
        return ParallelLayers(configured.model, plan, CountingAxis(None, size, 0), None)

    if wanted > 1:
        found[wanted] = split(wanted)
        return found
    for size in divisors(devices)[1:]:
        with suppress(ValueError):
            found[size] = split(size)
    return found


def _about_host_memory(run: Estimate, best: int | None) -> list[str]:
    notes = []
    if run.options.cpu_offload:
        shards = best or run.per_node
        state = replace(run, options=replace(run.options, cpu_offload=False)).memory(shards)
        offloaded = run.per_node * (state["parameters"] + state["gradients"] + state["optimizer"])
        notes.append(f"With `cpu_offload` and shard_size={shards}, each host holds {offloaded / 1e9:.1f} GB of state.")
    for_rounds = run.per_node * run.host_memory_of_rounds(best) if best else 0
    if for_rounds:
        notes.append(
            f"With a `delay`, each host holds up to {size_text(for_rounds)} for DiLoCo, and the devices nothing."
        )
    return notes


def _about_optimizer(needs: Needs, shards: int) -> str:
    if needs.layout is None:
        return f"Of the wrapper {needs.name}, only the state that it makes when it is built is counted."
    text = f"{needs.name} runs in the layout {needs.layout!r}. With shard_size={shards}, the busiest rank does {needs.work(shards):.1e} operations in its step."
    if needs.layout == "on demand":
        text += " What stays sharded shows only in the run, so it is counted as on whole tensors. If it is elementwise, pass `optimizer_layout='shards'`."
    is_measured = all(cost.is_measured for _, cost in needs.costs)
    return text if is_measured else f"{text} It does not run on tensors without values, so Adam's needs are ASSUMED."


def _activations(
    model: nn.Module,
    unit_plan: UnitPlan,
    sharding: ShardingOptions,
    shape: tuple[int, ...] | None,
    gpu: bool,
    split: ParallelLayers,
) -> tuple[Activations, str]:
    if shape is None:
        return Activations(), "Activations are LEFT OUT. Give --batch-shape to include them."
    policy = sharding.checkpointing_policy
    recomputed = unit_plan.blocks if policy == "auto" else select("activation_checkpointing_policy", policy, model)
    try:
        half = {slot.name for slot in gathered_in_half(unit_plan, sharding, split.layers)}
        found = measure(model, shape, sharding.dtypes, half, recomputed, gpu, split)
    except Exception as error:
        reason = f"the model did not run on fake tensors of that shape ({str(error)[:200]})"
        return Activations(), f"Activations are LEFT OUT: {reason}."
    return found, f"Activations are estimated by running {found.method} on fake tensors, with CPU kernels."


def _row(run: Estimate, shards: int, flags: PlanFlags) -> MeshOption:
    memory = run.memory(shards)
    traffic = run.traffic(shards)
    return {
        "shard_size": shards,
        "replicate_size": run.replicas(shards),
        "tensor_parallel_size": run.tensor_size,
        "memory": memory,
        "traffic": traffic,
        "optimizer_operations": sum(needs.work(shards) for needs in run.optimizers),
        "link_seconds": traffic["between_nodes"] / flags.link if flags.link else None,
        "fits": memory["peak"] <= _USABLE * flags.memory,
    }


def _recommend(rows: list[MeshOption], devices: int) -> int | None:
    """Of the groups that fit inside a node, the one that sends least between nodes, and then inside them.

    Else the fewest whole nodes that fit: wider groups send about as much, over more hops. All ranks are whole nodes.
    """
    fitting = {row["shard_size"] * row["tensor_parallel_size"]: row for row in rows if row["fits"]}
    inside = [row for ranks, row in fitting.items() if devices % ranks == 0]
    if inside:
        best = min(inside, key=lambda row: (row["traffic"]["between_nodes"], row["traffic"]["inside_node"]))
        return best["shard_size"]
    return next((row["shard_size"] for ranks, row in fitting.items() if ranks % devices == 0), None)


def _yaml(
    trainer: TrainerArguments, configured: ConfiguredModel, sharding: ShardingOptions, shards: int, tensor_size: int
) -> str:
    replaced = ("replicate_size", "device_mesh", "sharding_strategy", "tensor_parallel_size")
    init_args = {key: value for key, value in configured.strategy_args.items() if key not in replaced}
    init_args["shard_size"] = shards
    if tensor_size > 1:
        init_args["tensor_parallel_size"] = tensor_size
    if not sharding.reshard_after_forward:
        init_args["sharding_strategy"] = "HYBRID_SHARD_ZERO2"
    if sharding.checkpointing_policy == "auto":
        init_args["activation_checkpointing_policy"] = "auto"
    sync = sharding.replica_sync
    if sync:
        init_args["replica_sync"] = asdict(sync) if isinstance(sync, DiLoCo) else sync
    strategy = {"class_path": configured.strategy_class, "init_args": init_args}
    return yaml.safe_dump({"trainer": {**trainer, "strategy": strategy}}, sort_keys=False)

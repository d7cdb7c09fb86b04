"""A plan: the estimate for each shard size and tensor size, and the one to choose."""

import re
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import yaml
from torch import nn

from lightning_hsdp.config.options import count, dtypes_for
from lightning_hsdp.config.settings import MeshRequest, Settings, ShardingOptions
from lightning_hsdp.mesh.axes import divisors, mesh_shape
from lightning_hsdp.parallel import ParallelLayers
from lightning_hsdp.planning.activations import Activations, CountingAxis, measure
from lightning_hsdp.planning.estimate import Estimate
from lightning_hsdp.planning.link import advise
from lightning_hsdp.planning.optimizers import Needs, find_optimizers, needs_of
from lightning_hsdp.planning.weights import weights_by_unit
from lightning_hsdp.replica_sync.diloco import DiLoCo
from lightning_hsdp.replica_sync.modes import parse_mode
from lightning_hsdp.sharding.half import gathered_in_half
from lightning_hsdp.sharding.units import UnitPlan, plan_units, select
from lightning_hsdp.support.messages import size_text

_SHORT_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
# The rest of a device is for the CUDA context, NCCL's buffers and fragmentation.
_USABLE = 0.9


@dataclass
class ConfiguredModel:
    """The model to plan for, and what its config says."""

    model: nn.Module
    settings: Settings
    strategy_class: str
    strategy_args: dict[str, Any] = field(default_factory=dict)
    # The config's `trainer` section, whose values stand in for flags that are not given.
    trainer: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass
class PlanFlags:
    """The command's flags. One that is None is taken from the config."""

    memory: int
    nodes: int | None
    devices: int | None
    link: float | None
    batch_shape: tuple[int, ...] | None
    precision: str | None
    accumulate: int | None
    optimizer: str | None
    zero2: bool
    activation_checkpointing: bool
    replica_sync: str | dict[str, Any] | None
    backend: str | None
    tensor_parallel_size: int | None = None
    step_time: float | None = None


def make_plan(source: ConfiguredModel, request: PlanFlags) -> dict[str, Any]:
    trainer = _trainer(source, request)
    sharding = _sharding(source, request, trainer["precision"])
    layout, parameters = plan_units(source.model, sharding), sum(param.numel() for param in source.model.parameters())
    nodes, devices, micro_batches = trainer["num_nodes"], trainer["devices"], trainer["accumulate_grad_batches"]
    wanted = source.settings.mesh.tensor_size
    wanted = (
        wanted
        if request.tensor_parallel_size is None
        else count("--tensor-parallel-size", request.tensor_parallel_size)
    )
    splits = _splits(source, wanted, nodes, devices)
    weights = {size: weights_by_unit(layout, sharding, split) for size, split in splits.items()}
    gloo = request.backend == "gloo" if request.backend else source.trainer.get("accelerator") == "cpu"
    found, about_optimizer = find_optimizers(source.model, request.optimizer, source.optimizer)
    optimizers = needs_of(found, [weight for unit in weights[1] for weight in unit], source.settings.optimizer_layout)

    runs, rows, about_activations = {}, {}, {}
    for size, units in weights.items():
        activations, about = _activations(source.model, layout, sharding, request.batch_shape, not gloo, splits[size])
        needs = [each.for_weights([weight for unit in units for weight in unit]) for each in optimizers]
        runs[size] = Estimate(units, sharding, nodes, devices, micro_batches, needs, activations, gloo, size)
        rows[size] = [_row(runs[size], shards, request) for shards in divisors(nodes * devices // size)]
        about_activations[size] = about
    choices = {size: _recommend(each, devices) for size, each in rows.items()}
    # A tensor axis also divides the global batch, so it is chosen only if it is asked for, or if nothing else fits.
    tensor_size = wanted if wanted > 1 else next((size for size, shards in choices.items() if shards), 1)
    run, best = runs[tensor_size], choices[tensor_size]
    advice, about_link = advise(run, best, request.link, request.step_time) if best else (None, [])

    notes = [
        "Parameters, gradients and the optimizer's state are counted. Gathered units and the peak are estimated.",
        *(_about(needs, best or devices) for needs in run.optimizers),
        *about_optimizer,
        f"Left out: the CUDA context, NCCL's buffers and fragmentation ({1 - _USABLE:.0%} of the memory is set aside).",
        "Traffic assumes ring collectives, without packet headers. Link time is not overlapped with compute.",
        *about_link,
        *dict.fromkeys(about_activations.values()),
        *["The ranks of a tensor group share one batch, so a step has fewer samples by that factor."] * (len(runs) > 1),
        *source.notes,
    ]
    if sharding.cpu_offload:
        state = replace(run, options=replace(sharding, cpu_offload=False)).memory(best or devices)
        held = devices * sum(state[part] for part in ("parameters", "gradients", "optimizer"))
        notes.append(
            f"With `cpu_offload` and shard_size={best or devices}, each host holds {held / 1e9:.1f} GB of state."
        )
    if best and (held := devices * run.host_memory_of_rounds(best)):
        notes.append(f"With a `delay`, each host holds up to {size_text(held)} for DiLoCo, and the devices nothing.")
    return {
        "parameters": parameters,
        "units": len(layout.units),
        **trainer,
        "optimizers": [{"name": needs.name, "layout": needs.layout} for needs in optimizers],
        "options": rows[1],
        "tensor_options": [
            {**row, "is_best": row["shard_size"] == choices[n]} for n in rows if n > 1 for row in rows[n]
        ],
        "counts_activations": bool(run.activations.method),
        "recommended": best,
        "recommended_tensor_parallel_size": tensor_size,
        "replica_sync": advice,
        "yaml": best and _yaml(trainer, source, sharding, best, tensor_size),
        "notes": notes,
    }


def _splits(source: ConfiguredModel, wanted: int, nodes: int, devices: int) -> dict[int, ParallelLayers]:
    """For size 1, and for the size that is ``wanted`` or else each inside a node that the model's plan allows."""
    mesh_shape(MeshRequest(None, None, tensor_size=wanted), nodes * devices, devices)
    plan, found = (
        source.settings.sharding.tensor_plan or "auto",
        {1: ParallelLayers(source.model, None, CountingAxis(None, 1, 0), None)},
    )
    if isinstance(plan, dict) and not all(isinstance(style, str) for style in plan.values()):
        raise ValueError("`plan` can count only the styles that have names, but `tensor_parallel_plan` has torch's.")
    for size in [wanted] if wanted > 1 else divisors(devices)[1:]:
        with nullcontext() if wanted > 1 else suppress(ValueError):
            found[size] = ParallelLayers(source.model, plan, CountingAxis(None, size, 0), None)
    return found


def _about(needs: Needs, shards: int) -> str:
    if needs.layout is None:
        return f"Of the wrapper {needs.name}, only the state that it makes when it is built is counted."
    text = f"{needs.name} runs in the layout {needs.layout!r}. With shard_size={shards}, the busiest rank does {needs.work(shards):.1e} operations in its step."
    if needs.layout == "on demand":
        text += " What stays sharded shows only in the run, so it is counted as on whole tensors. If it is elementwise, pass `optimizer_layout='shards'`."
    is_measured = all(cost.is_measured for _, cost in needs.costs)
    return text if is_measured else f"{text} It does not run on tensors without values, so Adam's needs are ASSUMED."


def _trainer(source: ConfiguredModel, request: PlanFlags) -> dict[str, Any]:
    def number(flag: str, given: int | None, key: str, default: int | None) -> int:
        if given is not None:
            return count(flag, given)
        value = source.trainer.get(key)
        if isinstance(value, str):  # LightningCLI reads "2" as 2, and the Trainer reads "0,1" as two devices.
            value = re.findall(r"\d+", value) if "," in value else yaml.safe_load(value)
        if value not in (None, "auto", -1):
            return count(f"trainer.{key}", len(value) if key == "devices" and isinstance(value, list) else value)
        if default is None:
            raise ValueError(f"`{flag}` must be a whole number, since no config gives one. Add, say, `{flag} 8`.")
        return default

    precision = str(request.precision or source.trainer.get("precision") or "32-true")
    return {
        "num_nodes": number("--nodes", request.nodes, "num_nodes", 1),
        "devices": number("--devices", request.devices, "devices", None),
        "precision": _SHORT_PRECISIONS.get(precision, precision),
        "accumulate_grad_batches": number("--accumulate", request.accumulate, "accumulate_grad_batches", 1),
    }


def _sharding(source: ConfiguredModel, request: PlanFlags, precision: str) -> ShardingOptions:
    given = source.settings.sharding
    return replace(
        given,
        dtypes=dtypes_for(precision, source.settings.mixed_precision),
        reshard_after_forward=given.reshard_after_forward and not request.zero2,
        checkpointing_policy="auto" if request.activation_checkpointing else given.checkpointing_policy,
        replica_sync=parse_mode(request.replica_sync) or given.replica_sync,
    )


def _activations(
    model: nn.Module,
    layout: UnitPlan,
    sharding: ShardingOptions,
    shape: tuple[int, ...] | None,
    gpu: bool,
    split: ParallelLayers,
) -> tuple[Activations, str]:
    if shape is None:
        return Activations(), "Activations are LEFT OUT. Give --batch-shape to include them."
    policy = sharding.checkpointing_policy
    recomputed = layout.blocks if policy == "auto" else select("activation_checkpointing_policy", policy, model)
    try:
        half = {slot.name for slot in gathered_in_half(layout, sharding, split.layers)}
        found = measure(model, shape, sharding.dtypes, half, recomputed, gpu, split)
    except Exception as error:
        reason = f"the model did not run on fake tensors of that shape ({str(error)[:200]})"
        return Activations(), f"Activations are LEFT OUT: {reason}."
    return found, f"Activations are estimated by running {found.method} on fake tensors, with CPU kernels."


def _row(run: Estimate, shards: int, request: PlanFlags) -> dict[str, Any]:
    memory, traffic = run.memory(shards), run.traffic(shards)
    return {
        "shard_size": shards,
        "replicate_size": run.nodes * run.per_node // shards // run.tensor_size,
        "tensor_parallel_size": run.tensor_size,
        "memory": memory,
        "traffic": traffic,
        "optimizer_operations": sum(needs.work(shards) for needs in run.optimizers),
        "link_seconds": traffic["between_nodes"] / request.link if request.link else None,
        "fits": memory["peak"] <= _USABLE * request.memory,
    }


def _recommend(rows: list[dict[str, Any]], devices: int) -> int | None:
    """Of the groups that fit inside a node, the one that sends least between nodes, and then inside them.

    Else the fewest whole nodes that fit: wider groups send about as much, over more hops. All ranks are whole nodes.
    """
    fitting = {row["shard_size"] * row["tensor_parallel_size"]: row for row in rows if row["fits"]}
    if inside := [row for ranks, row in fitting.items() if devices % ranks == 0]:
        return min(inside, key=lambda row: (row["traffic"]["between_nodes"], row["traffic"]["inside_node"]))[
            "shard_size"
        ]
    return next((row["shard_size"] for ranks, row in fitting.items() if ranks % devices == 0), None)


def _yaml(
    trainer: dict[str, Any], source: ConfiguredModel, sharding: ShardingOptions, shards: int, tensor_size: int
) -> str:
    replaced = ("replicate_size", "device_mesh", "sharding_strategy", "tensor_parallel_size")
    init_args = {key: value for key, value in source.strategy_args.items() if key not in replaced}
    init_args["shard_size"] = shards
    if tensor_size > 1:
        init_args["tensor_parallel_size"] = tensor_size
    if not sharding.reshard_after_forward:
        init_args["sharding_strategy"] = "HYBRID_SHARD_ZERO2"
    if sharding.checkpointing_policy == "auto":
        init_args["activation_checkpointing_policy"] = "auto"
    if sync := sharding.replica_sync:
        init_args["replica_sync"] = asdict(sync) if isinstance(sync, DiLoCo) else sync
    strategy = {"class_path": source.strategy_class, "init_args": init_args}
    return yaml.safe_dump({"trainer": {**trainer, "strategy": strategy}}, sort_keys=False)

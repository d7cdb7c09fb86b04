"""Estimate memory and traffic for each possible shard_size, and recommend one."""

import argparse
import json
import re
from dataclasses import asdict, is_dataclass, replace
from typing import Any

import torch
import yaml

from lightning_hsdp import options
from lightning_hsdp.cli.common import parse_size, plain, size_text
from lightning_hsdp.mesh import divisors
from lightning_hsdp.planning import activations
from lightning_hsdp.planning.estimate import Run, weights_by_unit
from lightning_hsdp.planning.sources import Source, load_source
from lightning_hsdp.precision import HSDPPrecision
from lightning_hsdp.replica_sync.modes import parse_mode
from lightning_hsdp.sharding.units import plan_layout, select

_OPTIMIZER_STATES = {"adam": 2, "momentum": 1, "sgd": 0}
_SHORT_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
# The rest of a device is for the CUDA context, NCCL's buffers and fragmentation.
_USABLE = 0.9


def _speed(text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*) *([kKmMgGtT])(bit|bit/s|bps|b/s|B/s|Bps)", text.strip())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"must be a speed with a unit, such as 25Gbit or 3GB/s, but is {text!r}")
    return float(found[1]) * 1000 ** " kmgt".index(found[2].lower()) / (1 if "B" in found[3] else 8)


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*( *[,x] *[1-9]\d*)*", text.strip()):
        raise argparse.ArgumentTypeError(f"must be sizes such as 4,2048, but is {text!r}")
    return tuple(map(int, re.findall(r"\d+", text)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a LightningCLI config, an import path (package.module.Class), or a Hugging Face name or config")
    add("--nodes", type=int, help="default: the config's, or 1")
    add("--devices", type=int, help="for each node (default: the config's)")
    add("--memory", type=parse_size, required=True, help="of one device, such as 80GB")
    add("--link", type=_speed, help="between nodes, such as 25Gbit")
    add("--batch-shape", type=_shape, help="of one rank's input, such as 4,2048; without it, activations are left out")
    add("--precision", help="default: the config's, or 32-true")
    add("--accumulate", type=int, help="micro-batches in an optimizer step (default: the config's, or 1)")
    add("--optimizer", choices=_OPTIMIZER_STATES, default="adam", help="default: adam")
    add("--zero2", action="store_true", help="keep weights gathered from forward to backward")
    add("--activation-checkpointing", action="store_true", help="recompute each unit")
    add("--replica-sync", help="fp32, bf16, int8 or diloco")
    add("--backend", choices=["nccl", "gloo"], help="default: nccl, or gloo if the config trains on CPU")
    add("--model-class", help="for a config that does not name it")
    add("--init-args", type=yaml.safe_load, default={}, help="the model's arguments, such as '{width: 512}'")
    add("--json", action="store_true", help="print JSON, in bytes and seconds")


def _sharding(arguments: argparse.Namespace, source: Source, precision: HSDPPrecision) -> options.ShardingOptions:
    given = source.strategy.options
    return replace(
        given,
        dtypes=source.strategy.dtypes or precision.dtypes,
        stored_dtype=precision.stored_dtype,
        reshard_after_forward=given.reshard_after_forward and not arguments.zero2,
        checkpointing_policy="auto" if arguments.activation_checkpointing else given.checkpointing_policy,
        replica_sync=parse_mode(arguments.replica_sync) or given.replica_sync,
    )


def make_plan(arguments: argparse.Namespace) -> dict[str, Any]:
    source = load_source(arguments.model, arguments.model_class, arguments.init_args)

    def setting(flag: str, key: str, default: Any) -> Any:
        return next(v for v in (getattr(arguments, flag), source.trainer.get(key), default) if v is not None)

    devices = setting("devices", "devices", "not given")
    devices = options.count("--devices", len(devices) if isinstance(devices, list) else devices)
    nodes = options.count("--nodes", setting("nodes", "num_nodes", 1))
    micro_batches = options.count("--accumulate", setting("accumulate", "accumulate_grad_batches", 1))
    name = str(setting("precision", "precision", "32-true"))
    precision = HSDPPrecision(_SHORT_PRECISIONS.get(name, name))
    sharding, model = _sharding(arguments, source, precision), source.model
    layout = plan_layout(model, sharding)
    units, count = weights_by_unit(layout, sharding), sum(param.numel() for param in model.parameters())

    notes = [
        f"Parameters, gradients and {arguments.optimizer} state are counted. Gathered units and the peak are estimated.",
        f"Left out: the CUDA context, NCCL's buffers and fragmentation ({1 - _USABLE:.0%} of the memory is set aside), and the optimizer's temporaries (none when fused).",
        "Traffic assumes ring collectives, without packet headers. Link time is not overlapped with compute.",
    ]
    measured = activations.Activations()
    if arguments.batch_shape:
        policy = sharding.checkpointing_policy
        recomputed = (
            list(layout.units)[:-1] if policy == "auto" else select("activation_checkpointing_policy", policy, model)
        )
        dtype: torch.dtype | None = sharding.dtypes.param or sharding.stored_dtype
        try:
            measured = activations.measure(model, arguments.batch_shape, dtype, recomputed)
            notes.append(f"Activations are estimated by running {measured.method} on fake tensors, with CPU kernels.")
        except Exception as error:
            notes.append(
                f"Activations are LEFT OUT: the model did not run on fake tensors of that shape ({str(error)[:200]})."
            )
    else:
        notes.append("Activations are LEFT OUT. Give --batch-shape to include them.")

    gloo = arguments.backend == "gloo" if arguments.backend else source.trainer.get("accelerator") == "cpu"
    job = Run(units, sharding, nodes, devices, micro_batches, _OPTIMIZER_STATES[arguments.optimizer], measured, gloo)
    rows = []
    for shards in divisors(nodes * devices):
        memory, traffic = job.memory(shards), job.traffic(shards)
        seconds = traffic["between_nodes"] / arguments.link if arguments.link else None
        fits = memory["peak"] <= _USABLE * arguments.memory
        sizes = {"shard_size": shards, "replicate_size": nodes * devices // shards}
        rows.append({**sizes, "memory": memory, "traffic": traffic, "link_seconds": seconds, "fits": fits})

    # The least traffic inside a node. If only wider groups fit, their bytes differ little, and the smallest has fewest hops.
    fitting = [row for row in rows if row["fits"]]
    inside = [row for row in fitting if devices % row["shard_size"] == 0]
    best = (
        min(inside, key=lambda row: tuple(reversed(row["traffic"].values()))) if inside else next(iter(fitting), None)
    )
    trainer = {
        "num_nodes": nodes,
        "devices": devices,
        "precision": precision.precision,
        "accumulate_grad_batches": micro_batches,
    }
    return {
        "parameters": count,
        "units": len(units),
        **trainer,
        "options": rows,
        "recommended": best and best["shard_size"],
        "yaml": best and _yaml(trainer, source, sharding, best["shard_size"]),
        "notes": notes,
    }


def _yaml(trainer: dict[str, Any], source: Source, sharding: options.ShardingOptions, shards: int) -> str:
    given = source.trainer.get("strategy")
    kept = (given.get("init_args") or {}) if isinstance(given, dict) and "HSDP" in given.get("class_path", "") else {}
    init_args = {
        key: value for key, value in kept.items() if key not in ("replicate_size", "device_mesh", "sharding_strategy")
    }
    init_args["shard_size"] = shards
    if not sharding.reshard_after_forward:
        init_args["sharding_strategy"] = "HYBRID_SHARD_ZERO2"
    if sharding.checkpointing_policy == "auto":
        init_args["activation_checkpointing_policy"] = "auto"
    if sync := sharding.replica_sync:
        init_args["replica_sync"] = asdict(sync) if is_dataclass(sync) else sync  # type: ignore[arg-type]
    strategy = {"class_path": "lightning_hsdp.HSDPStrategy", "init_args": init_args}
    return yaml.safe_dump({"trainer": {**trainer, "strategy": strategy}}, sort_keys=False)


def run(arguments: argparse.Namespace) -> None:
    plan = make_plan(arguments)
    if arguments.json:
        print(json.dumps(plan, indent=2))
        return
    print(
        f"{plan['parameters']:,} parameters in {plan['units']} units, {plan['precision']}, {plan['num_nodes']} x {plan['devices']} devices"
    )
    print("Memory is for one rank. Traffic is what one node sends in an optimizer step.\n")
    lines = [
        [
            "shard_size",
            "params",
            "grads",
            "optimizer",
            "gathered",
            "activations",
            "peak",
            "fits",
            "inside",
            "between",
            "link time",
        ]
    ]
    for row in plan["options"]:
        seconds = "" if row["link_seconds"] is None else f"{row['link_seconds']:.2f} s"
        memory, traffic = (map(size_text, row[part].values()) for part in ("memory", "traffic"))
        lines.append([str(row["shard_size"]), *memory, "yes" if row["fits"] else "no", *traffic, seconds])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(*("  ".join(map(str.rjust, line, widths)) for line in lines), sep="\n")
    if plan["recommended"]:
        print(f"\nRecommended: shard_size={plan['recommended']}\n\n{plan['yaml']}")
    else:
        print("\nNothing fits. Try --activation-checkpointing, a smaller batch, more nodes, or `cpu_offload`.\n")
    print(*(f"- {plain(note)}" for note in plan["notes"]), sep="\n")

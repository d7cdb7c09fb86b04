"""Estimate memory and traffic for each possible shard_size and tensor_parallel_size, and recommend one."""

import argparse
import json
import shlex
from dataclasses import fields
from typing import Any

import yaml

from lightning_hsdp.cli.common import plain
from lightning_hsdp.cli.models import load_model
from lightning_hsdp.planning.plan import PlanFlags, make_plan
from lightning_hsdp.support.messages import size_text

_COLUMNS = "params grads optimizer gathered activations peak fits inside between"


def _print_table(rows: list[dict[str, Any]], sizes: list[str]) -> None:
    lines = [[*sizes, *_COLUMNS.split(), "link time"]]
    for row in rows:
        seconds = "" if row["link_seconds"] is None else f"{row['link_seconds']:.2f} s"
        memory, traffic = (map(size_text, row[part].values()) for part in ("memory", "traffic"))
        lines.append([*(str(row[size]) for size in sizes), *memory, "yes" if row["fits"] else "no", *traffic, seconds])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(*("  ".join(map(str.rjust, line, widths)) for line in lines), sep="\n")


def _print_advice(gradient_seconds: float, step_seconds: float, recommended: object) -> None:
    print(
        f"The float32 gradient takes {gradient_seconds:.3g} s on this link, or {gradient_seconds / step_seconds:.3g} steps of {step_seconds:.3g} s."
    )
    if recommended is None:
        print("Recommended for the link: the default, with no replica_sync\n")
        return
    text = yaml.safe_dump([recommended], default_flow_style=True, sort_keys=False).strip()[1:-1]
    print(f"Recommended for the link: replica_sync: {text}")
    print(f"To count it in the table and put it in the YAML, add --replica-sync {shlex.quote(text)}\n")


def run(arguments: argparse.Namespace) -> None:
    source = load_model(arguments.model, arguments.model_class, arguments.init_args)
    plan = make_plan(source, PlanFlags(**{field.name: getattr(arguments, field.name) for field in fields(PlanFlags)}))
    if arguments.json:
        print(json.dumps(plan, indent=2))
        return
    print(
        f"{plan['parameters']:,} parameters in {plan['units']} units, {plan['precision']}, {plan['num_nodes']} x {plan['devices']} devices"
    )
    print("Memory is for one rank. Traffic is what one node sends in an optimizer step.\n")
    _print_table(plan["options"], ["shard_size"])
    if rows := plan["tensor_options"]:
        print("\nWith a tensor axis, the best shard_size for each of its sizes, or else the largest:\n")
        best = {row["tensor_parallel_size"]: row for row in sorted(rows, key=lambda row: row["is_best"])}
        _print_table([best[size] for size in sorted(best)], ["tensor_parallel_size", "shard_size"])
    if plan["recommended"]:
        caveat = "" if plan["counts_activations"] else ", WITHOUT room for activations (see below)"
        size = plan["recommended_tensor_parallel_size"]
        caveat = f", tensor_parallel_size={size}" * (size > 1) + caveat
        print(f"\nRecommended: shard_size={plan['recommended']}{caveat}\n\n{plan['yaml']}")
        if plan["replica_sync"]:
            _print_advice(**plan["replica_sync"])
    else:
        print("\nNothing fits. Try --activation-checkpointing, a smaller batch, more nodes, or `cpu_offload`.\n")
    print(*(f"- {plain(note)}" for note in plan["notes"]), sep="\n")

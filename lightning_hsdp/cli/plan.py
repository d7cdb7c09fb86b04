"""Estimate memory and traffic for each possible shard_size and tensor_parallel_size, and recommend one."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import fields

import yaml

from lightning_hsdp.cli.common import plain
from lightning_hsdp.cli.models import load_model
from lightning_hsdp.planning.inputs import PlanFlags
from lightning_hsdp.planning.plan import make_plan
from lightning_hsdp.planning.report import LinkAdvice, MeshOption, PlanReport
from lightning_hsdp.support.messages import size_text
from lightning_hsdp.support.patches import Patches


def run(arguments: argparse.Namespace) -> None:
    flags = PlanFlags(**{field.name: getattr(arguments, field.name) for field in fields(PlanFlags)})
    with Patches() as patches:
        if os.getcwd() not in sys.path:  # The user's own modules must be found, as under `python -m`.
            patches.replace(sys, "sys.path", [*sys.path, os.getcwd()])
        plan = make_plan(load_model(arguments.model, arguments.model_class, arguments.init_args), flags)
    if arguments.json:
        print(json.dumps(plan, indent=2))
    else:
        _print_plan(plan)


def _print_plan(plan: PlanReport) -> None:
    print(
        f"{plan['parameters']:,} parameters in {plan['units']} units, {plan['precision']}, {plan['num_nodes']} x {plan['devices']} devices"
    )
    print("Memory is for one rank. Traffic is what one node sends in an optimizer step.\n")
    _print_table(plan["options"], with_tensor_size=False)
    if plan["tensor_options"]:
        print("\nWith a tensor axis, the best shard_size for each of its sizes, or else the largest:\n")
        best_last = sorted(plan["tensor_options"], key=lambda row: row["is_best"])
        best = {row["tensor_parallel_size"]: row for row in best_last}
        _print_table([best[size] for size in sorted(best)], with_tensor_size=True)
    if plan["recommended"]:
        _print_recommendation(plan)
    else:
        print("\nNothing fits. Try --activation-checkpointing, a smaller batch, more nodes, or `cpu_offload`.\n")
    for note in plan["notes"]:
        print(f"- {plain(note)}")


def _print_table(rows: Sequence[MeshOption], with_tensor_size: bool) -> None:
    cells = [_cells(row, with_tensor_size) for row in rows]
    lines = [list(cells[0]), *(list(each.values()) for each in cells)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.rjust, line, widths)))


def _cells(row: MeshOption, with_tensor_size: bool) -> dict[str, str]:
    """The text of a table's row, by the columns' titles."""
    memory = row["memory"]
    cells = {"tensor_parallel_size": str(row["tensor_parallel_size"])} if with_tensor_size else {}
    return cells | {
        "shard_size": str(row["shard_size"]),
        "params": size_text(memory["parameters"]),
        "grads": size_text(memory["gradients"]),
        "optimizer": size_text(memory["optimizer"]),
        "gathered": size_text(memory["gathered"]),
        "activations": size_text(memory["activations"]),
        "peak": size_text(memory["peak"]),
        "fits": "yes" if row["fits"] else "no",
        "inside": size_text(row["traffic"]["inside_node"]),
        "between": size_text(row["traffic"]["between_nodes"]),
        "link time": "" if row["link_seconds"] is None else f"{row['link_seconds']:.2f} s",
    }


def _print_recommendation(plan: PlanReport) -> None:
    text = f"Recommended: shard_size={plan['recommended']}"
    if plan["recommended_tensor_parallel_size"] > 1:
        text += f", tensor_parallel_size={plan['recommended_tensor_parallel_size']}"
    if not plan["counts_activations"]:
        text += ", WITHOUT room for activations (see below)"
    print(f"\n{text}\n\n{plan['yaml']}")
    if plan["replica_sync"]:
        _print_advice(plan["replica_sync"])


def _print_advice(advice: LinkAdvice) -> None:
    gradient = advice["gradient_seconds"]
    step = advice["step_seconds"]
    print(f"The float32 gradient takes {gradient:.3g} s on this link, or {gradient / step:.3g} steps of {step:.3g} s.")
    if advice["recommended"] is None:
        print("Recommended for the link: the default, with no replica_sync\n")
        return
    text = yaml.safe_dump([advice["recommended"]], default_flow_style=True, sort_keys=False).strip()[1:-1]
    print(f"Recommended for the link: replica_sync: {text}")
    print(f"To count it in the table and put it in the YAML, add --replica-sync {shlex.quote(text)}\n")

"""The lines that tell the user, at set-up, how a model is sharded."""

from collections import Counter

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.modules import plain_class
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.mesh.axes import shape_text
from lightning_hsdp.support.messages import name_ranks


def describe(model: ShardedModel) -> str:
    topology = model.topology
    rows = [name_ranks(row) for row in topology.mesh.mesh.flatten(1).tolist()]
    kinds = Counter(plain_class(unit.module).__name__ for unit in model.units[1:])
    units = [f"{count} x {name}" for name, count in kinds.items()]
    in_root = f"{sum(param.shard.numel() for param in model.units[0].params):,} parameters"
    if model.joined:
        in_root += f", with {len(model.joined)} blocks that are too small to be units"
    total = sum(param.numel() for param in model.params.values())
    on_rank = sum(local(param).numel() for param in model.params.values())
    lines = [
        f"HSDP mesh: {shape_text(topology.mesh.shape)} on {topology.device.type}",
        f"  Shard groups: {' | '.join(rows if len(rows) <= 4 else [*rows[:2], '...', rows[-1]])}",
        f"  Units: {', '.join([*units, f'the root ({in_root})'])}",
        f"  Parameters per rank: {on_rank:,} of {total:,}",
    ]
    if topology.splits_layers:
        split = sum(p.spec.shape.numel() for p in model.schedule.parameters.all if p.is_split)
        layers = sum(bool(layer.slices) for layer in model.parallel_layers.layers)
        lines.append(f"  Tensor parallel: {layers} layers, with {split / max(total, 1):.0%} of the parameters")
    if model.checkpointed:
        lines.append(f"  Activation checkpointing: {len(model.checkpointed)} modules")
    if model.options.replica_sync is not None:
        effect = "" if model.link.mode else ", which does nothing with one replica"
        lines.append(f"  Replica sync: {model.options.replica_sync}{effect}")
    return "\n".join(lines)

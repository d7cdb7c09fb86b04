"""Between the state that ``fabric.save`` is given, which a full file holds as it is, and Lightning's layout.

`Section.fabric` names the keys of the modules and the optimizers. In Lightning's layout, those are in ``state_dict`` and
``optimizer_states``, and the other entries lie under the checkpoint's key `FABRIC_ENTRIES`.
"""

from typing import Any

from lightning_hsdp._torch.modules import module_versions, with_module_versions
from lightning_hsdp.checkpoint.schema import SECTION, Section

FABRIC_ENTRIES = "fabric"


def from_fabric_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert to Lightning's layout. What Fabric has not saved stays as it is."""
    keys = Section.of(state).fabric
    if keys is None:
        return state
    rest = dict(state)
    weights: dict[str, object] = {}
    versions: dict[str, object] = {}
    for key, prefix in keys.modules.items():
        module_state = rest.pop(key)
        weights |= {prefix + name: value for name, value in module_state.items()}
        versions |= {(prefix + name).rstrip("."): each for name, each in module_versions(module_state).items()}
    checkpoint = {
        SECTION: rest.pop(SECTION),
        "state_dict": with_module_versions(weights, versions),
        FABRIC_ENTRIES: rest,
    }
    for name, given in (("global_step", "step"), ("global_step", "global_step"), ("epoch", "epoch")):
        if isinstance(rest.get(given), int):  # `lightning-hsdp inspect` shows these.
            checkpoint[name] = rest[given]
    if keys.optimizers:
        checkpoint["optimizer_states"] = [rest.pop(key) for key in keys.optimizers]
    return checkpoint


def as_fabric_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `from_fabric_state`."""
    keys = Section.of(checkpoint).fabric
    if keys is None:
        return checkpoint
    state = dict(zip(keys.optimizers, checkpoint.get("optimizer_states", ()), strict=False))
    weights = checkpoint["state_dict"]
    versions = module_versions(weights)
    for key, prefix in keys.modules.items():
        own_weights = {name[len(prefix) :]: value for name, value in weights.items() if name.startswith(prefix)}
        own_versions = {name[len(prefix) :]: each for name, each in versions.items() if f"{name}.".startswith(prefix)}
        state[key] = with_module_versions(own_weights, own_versions)
    return {**state, **checkpoint[FABRIC_ENTRIES], SECTION: checkpoint[SECTION]}

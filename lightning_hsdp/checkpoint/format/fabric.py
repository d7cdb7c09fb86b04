"""Between the state that ``fabric.save`` is given, which a full file holds as it is, and Lightning's layout.

The section's "fabric" entry names the keys of the modules, each with its prefix in ``state_dict``, and the keys of the
optimizers, in the order of ``optimizer_states``. The other entries lie under "fabric" in the checkpoint.
"""

from typing import Any

from lightning_hsdp._torch.modules import module_versions, with_module_versions
from lightning_hsdp.checkpoint.format.layout import SECTION


def from_fabric_state(state: dict[str, Any]) -> dict[str, Any]:
    if (keys := state.get(SECTION, {}).get("fabric")) is None:
        return state
    rest, weights, versions = dict(state), dict[str, Any](), dict[str, Any]()
    for key, prefix in keys["modules"].items():
        weights |= {prefix + name: value for name, value in rest[key].items()}
        versions |= {(prefix + name).rstrip("."): each for name, each in module_versions(rest.pop(key)).items()}
    checkpoint = {SECTION: rest.pop(SECTION), "state_dict": with_module_versions(weights, versions), "fabric": rest}
    for name, given in (("global_step", "step"), ("global_step", "global_step"), ("epoch", "epoch")):
        if isinstance(rest.get(given), int):  # For `inspect`.
            checkpoint[name] = rest[given]
    if keys["optimizers"]:
        checkpoint["optimizer_states"] = [rest.pop(key) for key in keys["optimizers"]]
    return checkpoint


def as_fabric_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if (keys := checkpoint.get(SECTION, {}).get("fabric")) is None:
        return checkpoint
    state = dict(zip(keys["optimizers"], checkpoint.get("optimizer_states", ()), strict=False))
    weights, versions = checkpoint["state_dict"], module_versions(checkpoint["state_dict"])
    for key, prefix in keys["modules"].items():
        own = {name[len(prefix) :]: value for name, value in weights.items() if name.startswith(prefix)}
        noted = {name[len(prefix) :]: each for name, each in versions.items() if f"{name}.".startswith(prefix)}
        state[key] = with_module_versions(own, noted)
    return {**state, **checkpoint["fabric"], SECTION: checkpoint[SECTION]}

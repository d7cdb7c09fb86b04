"""Reading Accelerate's FSDP settings, from a config file or the environment, as arguments of the strategy."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml

from lightning_hsdp.config import options
from lightning_hsdp.config.yaml_limits import check_limits
from lightning_hsdp.support.messages import rank_zero_info

MAX_BYTES = 2**18
MAX_DEPTH = 8

T = TypeVar("T")
_BOOLEANS = {
    **dict.fromkeys(("y", "yes", "t", "true", "on", "1"), True),
    **dict.fromkeys(("n", "no", "f", "false", "off", "0"), False),
}
_OLD_NAMES = {
    "backward_prefetch_policy": "backward_prefetch",
    "transformer_cls_to_wrap": "transformer_layer_cls_to_wrap",
}
_SECTIONS = {"fsdp_config": "fsdp_", "parallelism_config": "parallelism_config_"}
_ENVIRONMENT = "The environment"
_ZERO2 = ("SHARD_GRAD_OP", "HYBRID_SHARD_ZERO2")
_WRAP = {1: "TRANSFORMER_BASED_WRAP", 2: "SIZE_BASED_WRAP", 3: "NO_WRAP"}
_STATE_DICT = {1: "FULL_STATE_DICT", 2: "LOCAL_STATE_DICT", 3: "SHARDED_STATE_DICT"}
_PRECISION = {"no": "32-true", "false": "32-true", "fp16": "16-mixed", "bf16": "bf16-mixed"}
_ALWAYS = {
    "use_orig_params": "parameters always keep their names",
    "sync_module_states": "every rank always starts from rank 0's weights",
    "cpu_ram_efficient_loading": "build the model on the meta device and pass `pretrained=` for this",
}


@dataclass
class _Setting:
    """A value as it was written, and where."""

    text: str
    label: str
    where: str

    def read(self, parse: Callable[[str, str], T]) -> T:
        try:
            return parse(self.label, self.text)
        except ValueError as error:
            raise ValueError(f"{self.where}: {error}") from None

    def refuse(self, reason: str) -> ValueError:
        return ValueError(f"{self.where}: `{self.label}` is {self.text!r}, but {reason}.")


def _boolean(label: str, text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError(f"`{label}` must be true or false, but is {text!r}.")
    return _BOOLEANS[text.lower()]


def _integer(label: str, text: str) -> int:
    with suppress(ValueError):
        number = float(text)
        if number.is_integer():
            return int(number)
    raise ValueError(f"`{label}` must be a whole number, but is {text!r}.")


def _add(settings: dict[str, _Setting], name: str, setting: _Setting) -> None:
    name = _OLD_NAMES.get(name, name)
    if name in settings and settings[name].text.lower() != setting.text.lower():
        raise setting.refuse(f"{settings[name].where} gives {settings[name].text!r}")
    if setting.text.lower() not in ("", "null", "none", "~"):
        settings[name] = setting


class _Decoder(yaml.reader.Reader):
    """PyYAML's own way from bytes to text. The parser checks the characters later, when they have line numbers."""

    def check_printable(self, data: str) -> None:
        pass


def _compose(path: Path) -> yaml.Node | None:
    """YAML's node tree, which keeps line numbers and the text of each value, and builds no objects."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} must be at most {MAX_BYTES // 1024} kB, as any Accelerate config is, but is larger.")
    try:
        text = _Decoder(data).prefix(len(data)).removesuffix("\0")
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ValueError(f"{path}, line {line}: this is not {error.encoding} text. Save the file as UTF-8.") from None
    # Editors and web pages leave tabs at the ends of lines and no-break spaces within them.
    text = "\n".join(line.replace("\xa0", " ").rstrip() for line in text.splitlines())
    try:
        check_limits(yaml.parse(text, yaml.SafeLoader), path, MAX_DEPTH)
        return yaml.compose(text, yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(
            f"{path}, line {line}: YAML does not allow the character U+{error.character:04X}. Remove it, or save the file as UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"{path}, line {line}: this is not valid YAML: {error.problem}.") from None


def _entries(node: yaml.Node, path: Path) -> Iterator[tuple[str, yaml.Node, _Setting]]:
    for key, value in node.value:
        members = value.value if isinstance(value, yaml.SequenceNode) else [value]
        text = ",".join(m.value.strip() if isinstance(m, yaml.ScalarNode) else "{...}" for m in members)
        label = key.value.strip() if isinstance(key, yaml.ScalarNode) else "?"
        setting = _Setting(text, label, f"{path}, line {key.start_mark.line + 1}")
        if label == "<<":
            raise setting.refuse("merge keys are not read. Write the settings out")
        yield label.lower(), value, setting


def _read_file(path: Path) -> tuple[dict[str, _Setting], dict[str, _Setting]]:
    """The sharding settings, and the top-level ones."""
    root = _compose(path)
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path}, line 1: an Accelerate config must be a mapping of settings.")
    settings: dict[str, _Setting] = {}
    top: dict[str, _Setting] = {}
    for name, node, setting in _entries(root, path):
        if name in _SECTIONS and isinstance(node, yaml.MappingNode):
            for inner, _, value in _entries(node, path):
                _add(settings, inner.removeprefix(_SECTIONS[name]), value)
        elif name in _SECTIONS and setting.text.lower() not in ("", "null", "~"):
            raise setting.refuse("it must hold indented settings")
        elif name not in _SECTIONS and name.startswith(tuple(_SECTIONS.values())):
            raise setting.refuse("it is outside its section. Indent it under `fsdp_config` or `parallelism_config`")
        else:
            _add(top, name, setting)
    return settings, top


def _read_environment() -> tuple[dict[str, _Setting], dict[str, _Setting]]:
    settings: dict[str, _Setting] = {}
    top: dict[str, _Setting] = {}
    for variable, value in sorted(os.environ.items()):
        name = variable.lower()
        prefix = next(filter(name.startswith, _SECTIONS.values()), None)
        setting = _Setting(value.strip().strip("'\""), variable, _ENVIRONMENT)
        if name == "accelerate_mixed_precision":
            _add(top, "mixed_precision", setting)
        elif prefix is not None:
            _add(settings, name.removeprefix(prefix), setting)
    return settings, top


class _Translation:
    """Maps Accelerate's settings to the strategy's ``arguments``. Those that stay in ``unmapped`` are ignored."""

    def __init__(self, settings: dict[str, _Setting]) -> None:
        self.unmapped = settings
        self.arguments: dict[str, object] = {}
        self.notes: list[str] = []

    def take(self, name: str, parse: Callable[[str, str], T], default: T) -> T:
        return self.unmapped.pop(name).read(parse) if name in self.unmapped else default

    def run(self, overrides: Mapping[str, object]) -> None:
        if "version" in self.unmapped and self.unmapped["version"].read(_integer) not in (1, 2):
            raise self.unmapped["version"].refuse("it must be 1 or 2")
        version = self.take("version", _integer, 1)
        self._mesh(overrides, version)
        self._units()
        kind = self.take("state_dict_type", _one_of(_STATE_DICT), _STATE_DICT[1 if version == 1 else 3])
        if kind == "LOCAL_STATE_DICT":
            self.notes.append("LOCAL_STATE_DICT has no FSDP2 form, and the nearest is sharded")
        self.arguments["state_dict_type"] = "full" if kind == "FULL_STATE_DICT" else "sharded"
        for name, argument, parse in (
            ("offload_params", "cpu_offload", _boolean),
            ("forward_prefetch", "forward_prefetch", _boolean),
            ("backward_prefetch", "backward_prefetch", _one_of(options.PREFETCH)),
            ("ignored_modules", "ignored_modules", options.pattern),
        ):
            if name in self.unmapped:
                self.arguments[argument] = self.unmapped.pop(name).read(parse)
        if self.take("activation_checkpointing", _boolean, False):
            self.arguments["activation_checkpointing_policy"] = "auto"
        for name, reason in _ALWAYS.items():
            if name in self.unmapped:
                self.take(name, _boolean, False)
                self.notes.append(f"{name} ({reason})")

    def _mesh(self, overrides: Mapping[str, object], version: int) -> None:
        tensor_size = self.take("tp_size", _size, 1)
        if tensor_size > 1:
            self.arguments["tensor_parallel_size"] = tensor_size
        for name, kind in (("cp_size", "context"), ("sp_size", "sequence")):
            setting = self.unmapped.pop(name, None)
            if setting is not None and setting.read(_integer) != 1:
                raise setting.refuse(f"HSDPStrategy has no {kind} parallelism. Set it to 1")
        replicas = self.take("dp_replicate_size", _size, 1)
        shards = self.take("dp_shard_size", _size, 1)

        name, reshards = self._sharding_strategy(version)
        own_mesh = any(overrides.get(key) for key in ("shard_size", "replicate_size", "device_mesh", "process_group"))
        if name.startswith("HYBRID") or replicas > 1 or own_mesh:
            name = "HYBRID_SHARD" if reshards else "HYBRID_SHARD_ZERO2"
        elif name != "NO_SHARD":
            name = "FULL_SHARD" if reshards else "SHARD_GRAD_OP"
        self.arguments["sharding_strategy"] = name
        flat = "HYBRID" not in options.sharding_strategy(overrides.get("sharding_strategy", "HYBRID_SHARD"))
        # Both sizes are 1 by default, so that pair says nothing.
        if replicas * shards > 1 and not (own_mesh or flat):
            self.arguments.update(replicate_size=replicas, shard_size=shards)

    def _sharding_strategy(self, version: int) -> tuple[str, bool]:
        """Its name, and whether weights are resharded after forward.

        Accelerate's `reshard_after_forward` holds either a boolean or, in FSDP's version 1, the strategy's name.
        """
        name = self.take("sharding_strategy", _one_of(options.SHARDING), "")
        setting = self.unmapped.pop("reshard_after_forward", None)
        if setting is None:
            return name or "FULL_SHARD", name not in _ZERO2
        # `accelerate launch` always sets both variables. The one that the user left out is FULL_SHARD or true.
        if setting.text.lower() in _BOOLEANS:
            reshards = setting.read(_boolean)
            if reshards and version == 1 and name in _ZERO2:
                self.notes.append(f"{setting.label} (in version 1, the sharding strategy decides)")
                reshards = False
            return name or "FULL_SHARD", reshards
        named = setting.read(_one_of(options.SHARDING))
        is_launchers_default = name == "FULL_SHARD" and setting.where == _ENVIRONMENT
        if name not in ("", named) and not is_launchers_default:
            raise setting.refuse(f"the sharding strategy is {name}")
        return named, named not in _ZERO2

    def _units(self) -> None:
        kind = self.take("auto_wrap_policy", _one_of(_WRAP), "NO_WRAP")
        policy: list[str] | str | int | None = None
        if kind == "TRANSFORMER_BASED_WRAP":
            names = self.take("transformer_layer_cls_to_wrap", lambda _, text: text, "").split(",")
            policy = [name.strip() for name in names if name.strip()] or "auto"
        elif kind == "SIZE_BASED_WRAP":
            policy = max(self.take("min_num_params", _integer, 0), 0) or None
        self.arguments["auto_wrap_policy"] = policy


def _one_of(names: dict[int, str]) -> Callable[[str, str], str]:
    return lambda label, text: options.choice(label, text, names)


def _size(label: str, text: str) -> int:
    return options.count(label, _integer(label, text))


def _trainer_arguments(top: dict[str, _Setting]) -> list[str]:
    arguments = []
    setting = top.pop("mixed_precision", None)
    if setting is not None:
        if setting.text.lower() not in _PRECISION:
            raise setting.refuse("HSDPStrategy supports only no, fp16 and bf16")
        arguments.append(f"precision={_PRECISION[setting.text.lower()]!r}")
    nodes = top.pop("num_machines").read(_size) if "num_machines" in top else 1
    arguments.append(f"num_nodes={nodes}")
    processes = top.pop("num_processes").read(_integer) if "num_processes" in top else 0
    if processes > 0:
        arguments.append(f"devices={processes // nodes}")
    return arguments


def accelerate_arguments(path: str | os.PathLike[str] | None, overrides: dict[str, Any]) -> dict[str, Any]:
    """The strategy's arguments for a config file, or for the environment if ``path`` is None. It logs the mapping."""
    settings, top = _read_environment() if path is None else _read_file(Path(path).expanduser())
    source = "the environment" if path is None else str(path)
    kind = top.pop("distributed_type", None)
    if kind and kind.text.upper() in ("DEEPSPEED", "MEGATRON_LM", "XLA", "TPU"):
        raise kind.refuse("only FSDP settings can be read")
    if not settings and not (kind and kind.text.upper() == "FSDP"):
        wanted = (
            "`FSDP_*` or `PARALLELISM_CONFIG_*` variables" if path is None else "`fsdp_config` or `parallelism_config`"
        )
        raise ValueError(f"There are no {wanted} in {source}. For the defaults, use `HSDPStrategy()`.")
    translation = _Translation(settings)
    translation.run(overrides)
    for_trainer = _trainer_arguments(top)
    mapped = [f"{key}={value!r}" for key, value in translation.arguments.items() if key not in overrides]
    ignored = [*translation.notes, *(setting.label for setting in (*translation.unmapped.values(), *top.values()))]
    parts = (
        ("Mapped", mapped),
        ("Overridden", list(overrides)),
        ("Ignored", ignored),
        ("Set on the Trainer", for_trainer),
    )
    lines = [f"  {title}: {', '.join(entries)}" for title, entries in parts if entries]
    rank_zero_info("\n".join([f"HSDPStrategy from the Accelerate settings in {source}", *lines]))
    return translation.arguments | overrides

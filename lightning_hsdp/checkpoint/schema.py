"""The schema of the ``hsdp`` section, which this package adds to Lightning's checkpoint dict.

In the checkpoint dict the section is plain data, so that ``torch.load(weights_only=True)``, hooks and a user's
``CheckpointIO`` need none of our classes. `Section.of` parses it and `Section.store_in` writes it back. No other module
knows its keys. Each field's comment says what it is and which function fills it. Formats 1 and 2 both have a field
unless the comment says otherwise. None stands for an absent key, and unknown keys are kept as they are.
"""

import math
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, ClassVar, Protocol, TypeVar

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lightning_hsdp.mesh.axes import AXES, SHARD, TENSOR, ranks_text
from lightning_hsdp.mesh.placement import SplitDims
from lightning_hsdp.mesh.roles import Role
from lightning_hsdp.weights.huggingface.description import ModelDescription


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]


Record = TypeVar("Record", bound=_Dataclass)
# The optimizer's number, a parameter's name or None for the optimizer as a whole, and the key in its state.
StateAddress = tuple[int, str | None, object]

# The section's key in a checkpoint dict.
SECTION = "hsdp"
# Each model has these entries, under its prefix in `state_dict`: "critic.replica_sync", or "replica_sync" for a lone one.
_REPLICA_SYNC = "replica_sync"
_BUFFERS = "buffers"
# The strategy's argument that sets each axis of a replica.
_ARGUMENTS = {SHARD: "shard_size", TENSOR: "tensor_parallel_size"}


@dataclass(frozen=True)
class MeshSizes:
    """The size of each mesh axis by its name, such as ``{"replicate": 2, "shard": 4}``. An absent axis has size 1."""

    by_axis: dict[str, int]

    @classmethod
    def of(cls, mesh: DeviceMesh) -> "MeshSizes":
        return cls(dict(zip(mesh.mesh_dim_names or AXES, mesh.shape, strict=False)))

    @property
    def shape(self) -> list[int]:
        return list(self.by_axis.values())

    @property
    def world_size(self) -> int:
        return math.prod(self.shape)

    def size_of(self, axis: str) -> int:
        return self.by_axis.get(axis, 1)

    def group_size(self, role: Role) -> int:
        return math.prod(self.size_of(axis) for axis in role.value)

    def is_same_mesh(self, other: "MeshSizes") -> bool:
        return all(self.size_of(axis) == other.size_of(axis) for axis in {*self.by_axis, *other.by_axis})

    def splits_data_like(self, other: "MeshSizes") -> bool:
        """Whether each rank gets the same batches on both meshes."""
        return all(self.group_size(role) == other.group_size(role) for role in (Role.DATA_PARALLEL, Role.SAME_BATCH))

    def splits_model_like(self, other: "MeshSizes") -> bool:
        """Whether a replica's ranks have the same shards on both meshes."""
        return all(self.size_of(axis) == other.size_of(axis) for axis in Role.REPLICA.value)

    def replica_arguments(self) -> dict[str, int]:
        """The strategy's arguments that give a replica of this shape."""
        return {_ARGUMENTS[axis]: size for axis, size in self.by_axis.items() if axis in Role.REPLICA.value}


@dataclass
class LoopState:
    """A rank's place in a Trainer's run. `Resume.loop_state` fills it."""

    # The state of every random generator.
    random: dict[str, Any]
    # For each sampler that Lightning has wrapped: the random state from which it drew this epoch's order.
    orders: list[dict[str, Any] | None] = field(default_factory=list)
    # The `state_dict` of each stateful training loader, and that of the data module.
    loaders: list[object] | None = None
    datamodule: object = None
    # The epoch in which the training loaders were made. It is negative if that is unknown, as in format 1.
    loaders_made_in: float = -1
    # Whether the epoch's data is used up, and the number of the epoch that starts next.
    epoch_over: bool = False
    next_epoch: int = 0
    # Whether a validation was due right after the save.
    validation_due: bool = False


@dataclass
class ReplicaState:
    """Under DiLoCo, a rank's shards of a replica other than the checkpoint's. `per_rank.replica_state` fills it."""

    state_dict: dict[str, Any]
    optimizer_states: list[dict[str, Any]]
    # Format 2: the tensors of callbacks and hooks, by their path in the checkpoint.
    others: dict[str, Tensor] = field(default_factory=dict)
    # Format 2: the state of the loss scaler.
    scaler: dict[str, Any] = field(default_factory=dict)
    # Format 2: for each optimizer, the split and the full shape of each sharded tensor, by its path in the state.
    optimizer_splits: list[dict[str, list[Any]]] | None = None


@dataclass
class RankState:
    """What one rank saves for itself alone."""

    # From a Trainer. Its fields are stored as keys of this record.
    loop: LoopState | None = None
    # From `fabric.save`: the entries that differ from rank 0's.
    fabric: dict[str, object] | None = None
    # By the model's prefix: the result of `ReplicaSync.own_state`. `per_rank.add_replica_sync` fills it.
    replica_sync: dict[str, dict[str, Any]] = field(default_factory=dict)
    replica: ReplicaState | None = None
    # Format 2, by the model's prefix and a buffer's name: its value here, and the fingerprint of the checkpoint's value.
    # `per_rank.add_buffers` fills it.
    buffers: dict[str, dict[str, list[Any]]] = field(default_factory=dict)
    unknown: dict[str, object] = field(default_factory=dict)

    @classmethod
    def parse(cls, stored: Mapping[str, Any]) -> "RankState":
        rest = dict(stored)
        return cls(
            loop=_take_record(LoopState, rest) if "random" in rest else None,
            fabric=rest.pop("fabric", None),
            replica_sync=_take_by_prefix(rest, _REPLICA_SYNC),
            replica=_take_nested(ReplicaState, rest, "replica"),
            buffers=_take_by_prefix(rest, _BUFFERS),
            unknown=rest,
        )

    def to_dict(self) -> dict[str, object]:
        return {
            **self.unknown,
            **(vars(self.loop) if self.loop is not None else {}),
            **_present({"fabric": self.fabric, "replica": _as_dict(self.replica)}),
            **_with_prefixes(self.replica_sync, _REPLICA_SYNC),
            **_with_prefixes(self.buffers, _BUFFERS),
        }


@dataclass
class SharedSyncState:
    """The state of a ``replica_sync`` mode that all replicas have alike. It is stored as one flat dict."""

    # The mode's `ReplicaSync.saved_as`.
    kind: str
    # The result of its `shared_state`.
    state: dict[str, Any]

    @classmethod
    def parse(cls, stored: Mapping[str, Any]) -> "SharedSyncState":
        state = dict(stored)
        kind = state.pop("kind")
        return cls(kind, state)

    def to_dict(self) -> dict[str, object]:
        return {"kind": self.kind, **self.state}


@dataclass
class PlainState:
    """The optimizers' entries that are not ``DTensor``s, although their parameters are sharded."""

    entries: list[StateAddress]
    # The other fields are present if some entries are saved for each shard. The sharded tensor `rows` has one padded
    # row of pickled entries for each rank of a replica, and `lengths` has the rows' lengths.
    rows: Tensor | None = None
    lengths: list[int] | None = None
    # The keys of the entries whose values differ from shard to shard.
    differing: list[str] | None = None


@dataclass
class FabricKeys:
    """The keys under which ``fabric.save`` was given modules and optimizers."""

    # Each module's key, with its prefix in `state_dict`.
    modules: dict[str, str]
    # In the order of `optimizer_states`.
    optimizers: list[str]


@dataclass
class PackedRanks:
    """Each rank's pickled `RankState` as a range of one tensor, so that a rank unpickles only its own."""

    bytes: Tensor
    # Rank r has `bytes[starts[r]:starts[r + 1]]`. The range is empty if that rank took no part in the save.
    starts: Tensor


@dataclass
class Section:
    """The ``hsdp`` section. All fields are empty for a checkpoint of another strategy."""

    # The adapters fill these, in `trainer/saving.py` and `fabric/checkpoints.py`.

    # The transformers and PEFT models, by their prefix in `state_dict`.
    models: dict[str, ModelDescription] | None = None
    # Only from Fabric: its keys, the loss scaler's state, and whether any rank has `RankState.fabric` entries.
    fabric: FabricKeys | None = None
    scaler: dict[str, Any] | None = None
    differs_by_rank: bool | None = None
    # This rank's state. A save moves it to `ranks`, and `select_own_state` sets it for a resume.
    own: RankState | None = None

    # `Checkpoints.save` fills these, or the function that is named.

    format: int | None = None
    # It is stored as a list of sizes under "mesh", with the names under "mesh_axes". Checkpoints without the names have
    # the axes replicate, shard and tensor. A checkpoint that was saved without a run has no mesh.
    mesh: MeshSizes | None = None
    # Format 2: the global ranks that took part, if one replica has saved without the others.
    saved_by: list[int] | None = None
    # For each optimizer, the names of its parameters in its own order.
    optimizer_params: list[list[str]] | None = None
    # Format 2, by the optimizer's number: `[seed, steps]` for each optimizer inside it that draws random numbers, and
    # None for any other. `optimizer_metadata.add_to` fills it.
    optimizer_draws: dict[int, list[list[int] | None]] | None = None
    # Format 2, by the optimizer's number and a parameter's name: the keys of the entries that are full tensors on every
    # rank. `optimizer_metadata.add_to` fills it.
    whole_state: dict[int, dict[str, list[object]]] | None = None
    # Format 2. `plain_state.set_apart` fills it.
    plain_state: PlainState | None = None
    # By the model's prefix. `per_rank.add_replica_sync` fills it.
    replica_sync: dict[str, SharedSyncState] = field(default_factory=dict)

    # The writers and readers in `checkpoint/format/` fill these.

    # How each sharded tensor was split, by its item's key. `layout.take_apart` fills it.
    sharded: dict[str, SplitDims] | None = None
    # Only in a folder's meta.pt: `state_dict._metadata`. `layout.take_apart` fills it, and `put_together` takes it out.
    module_versions: dict[str, Any] | None = None
    # Format 2, only in a full file. `full_writer` fills it, and `FullReader.load` turns it into `ranks`.
    packed_ranks: PackedRanks | None = None
    # The stored `RankState` of each global rank that has been read. Only a full file of format 1 has it on disk.
    ranks: dict[int, dict[str, Any]] | None = None

    unknown: dict[str, object] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> "Section":
        """Parse a checkpoint's section. The result shares its tensors and most of its containers."""
        rest = dict(checkpoint.get(SECTION, {}))
        own = _take(rest, "own")
        syncs = _take_by_prefix(rest, _REPLICA_SYNC)
        return cls(
            mesh=_take_mesh(rest),
            own=RankState.parse(own) if own is not None else None,
            fabric=_take_nested(FabricKeys, rest, "fabric"),
            plain_state=_take_nested(PlainState, rest, "plain_state"),
            packed_ranks=_take_nested(PackedRanks, rest, "packed_ranks"),
            replica_sync={prefix: SharedSyncState.parse(stored) for prefix, stored in syncs.items()},
            **{name: _take(rest, name) for name in _STORED_AS_IS},
            unknown=rest,
        )

    def to_dict(self) -> dict[str, Any]:
        known = {
            **{name: getattr(self, name) for name in _STORED_AS_IS},
            "mesh": self.mesh.shape if self.mesh is not None else None,
            "mesh_axes": list(self.mesh.by_axis) if self.mesh is not None else None,
            "own": self.own.to_dict() if self.own is not None else None,
            "fabric": _as_dict(self.fabric),
            "plain_state": _as_dict(self.plain_state),
            "packed_ranks": _as_dict(self.packed_ranks),
        }
        syncs = {prefix: sync.to_dict() for prefix, sync in self.replica_sync.items()}
        return {**self.unknown, **_present(known), **_with_prefixes(syncs, _REPLICA_SYNC)}

    def store_in(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[SECTION] = self.to_dict()

    def select_own_state(self, mesh: MeshSizes, rank: int) -> None:
        """Set `own` for a run that resumes on ``mesh``. It stays None unless every rank has a state that fits its data.

        No rank gets its state from a checkpoint that one replica has saved. The ranks that had one would draw another
        order of samples than the rest, start their epochs elsewhere, and wait for the rest in collectives.
        """
        self.own = None
        self.unknown["own"] = None  # Hooks find the key in either case.
        if self.mesh is None or self.saved_by is not None or not self.mesh.splits_data_like(mesh):
            return
        if (stored := (self.ranks or {}).get(rank)) is not None:
            self.own = RankState.parse(stored)

    def own_state_on(self, mesh: MeshSizes) -> RankState | None:
        """`own` if the checkpoint comes from the same mesh, which the state that is tied to a shard needs."""
        return self.own if self.mesh is not None and self.mesh.is_same_mesh(mesh) else None

    def parameter_names(self, optimizer: int) -> list[str] | None:
        return self.optimizer_params[optimizer] if self.optimizer_params else None

    def describe_ranks(self) -> str:
        """The ranks whose state the checkpoint has, for a message."""
        if self.saved_by is not None:
            return f"one replica's {len(self.saved_by)} ranks"
        return ranks_text(self.mesh.shape if self.mesh is not None else [1])


# The fields of `Section` whose stored value needs no conversion.
_STORED_AS_IS = (
    "format",
    "models",
    "scaler",
    "differs_by_rank",
    "saved_by",
    "optimizer_params",
    "optimizer_draws",
    "whole_state",
    "sharded",
    "module_versions",
    "ranks",
)


def format_of(checkpoint: Mapping[str, Any]) -> object:
    """The format version, or 0 for another strategy's checkpoint. It is checked before the rest is parsed."""
    return checkpoint.get(SECTION, {}).get("format", 0)


def _take(stored: dict[str, Any], key: str) -> Any:
    """Remove and return a value. A key that is stored with None stays, so that it is written back."""
    return stored.pop(key) if stored.get(key) is not None else None


def _take_mesh(stored: dict[str, Any]) -> MeshSizes | None:
    sizes = _take(stored, "mesh")
    axes = _take(stored, "mesh_axes") or ("replicate", "shard", "tensor")
    return MeshSizes(dict(zip(axes, sizes, strict=False))) if sizes is not None else None


def _take_record(cls: type[Record], stored: dict[str, Any]) -> Record:
    """Build a record from the keys that are named like its fields, and remove those."""
    return cls(**{each.name: stored.pop(each.name) for each in fields(cls) if each.name in stored})


def _take_nested(cls: type[Record], stored: dict[str, Any], key: str) -> Record | None:
    nested = _take(stored, key)
    return _take_record(cls, dict(nested)) if nested is not None else None


def _take_by_prefix(stored: dict[str, Any], name: str) -> dict[str, Any]:
    keys = [key for key in stored if key.rpartition(".")[2] == name]
    return {key.removesuffix(name): stored.pop(key) for key in keys}


def _with_prefixes(by_prefix: Mapping[str, object], name: str) -> dict[str, object]:
    return {prefix + name: value for prefix, value in by_prefix.items()}


def _present(values: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in values.items() if value is not None}


def _as_dict(record: _Dataclass | None) -> dict[str, object] | None:
    """``dataclasses.asdict`` would copy the tensors."""
    return _present(vars(record)) if record is not None else None

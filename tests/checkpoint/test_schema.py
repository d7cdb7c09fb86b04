"""The section's schema loses nothing that any version has written, and compares meshes by role."""

from pathlib import Path

import pytest

from lightning_hsdp import read_checkpoint
from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.checkpoint.schema import MeshSizes, RankState, Section

FIXTURES = Path(__file__).parent / "fixtures"


def assert_keeps(written, stored):
    for key, value in stored.items():
        if isinstance(value, dict):
            assert_keeps(written[key], value)
        else:
            assert all(a is b or a == b for a, b in zip(tree_leaves(written[key]), tree_leaves(value), strict=True))


@pytest.mark.parametrize("path", sorted(FIXTURES.rglob("*.ckpt")), ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_every_key_of_a_released_checkpoint_has_a_field(path):
    checkpoint = read_checkpoint(path)
    section = Section.of(checkpoint)
    assert section.unknown == {}
    assert section.mesh == MeshSizes({"replicate": 2, "shard": 2})
    assert_keeps(section.to_dict(), checkpoint["hsdp"])
    for stored in section.ranks.values():
        state = RankState.parse(stored)
        assert state.unknown == {}
        assert_keeps(state.to_dict(), stored)


def test_unknown_keys_and_each_models_entries_are_written_back():
    own = {"critic.buffers": {}, "critic.replica_sync": {"residuals": {}}, "later": 1}
    stored = {"format": 2, "own": own, "critic.replica_sync": {"kind": "Rounds", "steps": 1}, "later": 2}
    section = Section.of({"hsdp": stored})
    assert section.replica_sync["critic."].state == {"steps": 1}
    assert section.own.buffers == {"critic.": {}}
    assert section.to_dict() == stored


@pytest.mark.parametrize(
    ("sizes", "same_mesh", "same_data", "same_shards"),
    [
        ({"replicate": 2, "shard": 4}, True, True, True),
        ({"replicate": 4, "shard": 2}, False, True, False),
        ({"replicate": 1, "shard": 4}, False, False, True),
        ({"replicate": 1, "shard": 4, "tensor": 2}, False, False, False),
        ({"replicate": 2, "shard": 4, "tensor": 2}, False, False, False),
    ],
)
def test_meshes_are_compared_by_role(sizes, same_mesh, same_data, same_shards):
    saved = MeshSizes({"replicate": 2, "shard": 4})
    other = MeshSizes(sizes)
    assert saved.is_same_mesh(other) == same_mesh
    assert saved.splits_data_like(other) == same_data
    assert saved.splits_model_like(other) == same_shards

import os
from pathlib import Path
from unittest import mock

import pytest

from lightning_hsdp import HSDPStrategy
from lightning_hsdp.config.accelerate import accelerate_arguments
from lightning_hsdp.mesh.axes import mesh_shape
from tests.ranks import free_port, run
from tests.support import Net, alone, assert_close, fit, logged, placement, trainer_for

VERSION_1 = """\
distributed_type: FSDP
mixed_precision: no
num_machines: 2
num_processes: 16
fsdp_config:
  fsdp_sharding_strategy: 5
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_transformer_layer_cls_to_wrap: Block,Embedding
  fsdp_backward_prefetch_policy: 1
  fsdp_offload_params: false
  fsdp_state_dict_type: 2
  fsdp_use_orig_params: true
  fsdp_activation_checkpointing: true
  fsdp_made_up: 3
"""
EXPECTED = {
    "sharding_strategy": "HYBRID_SHARD_ZERO2",
    "auto_wrap_policy": ["Block", "Embedding"],
    "backward_prefetch": "BACKWARD_PRE",
    "cpu_offload": False,
    "state_dict_type": "sharded",
    "activation_checkpointing_policy": "auto",
}


def read(text, **overrides):
    Path("config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return accelerate_arguments("config.yaml", overrides)


@pytest.mark.parametrize(
    "text",
    [
        VERSION_1,
        "\ufeff" + VERSION_1.replace("\n", "\r\n"),
        VERSION_1.encode("utf-16"),
        VERSION_1.replace("\n", " \t\n").replace(": ", " :  ").replace("Block,", "Block , "),
        VERSION_1.replace("true", "'Yes'").replace("false", '" OFF"').replace("TRANSFORMER_BASED", "transformer_based"),
        VERSION_1.replace("  fsdp_", "  ")
        .replace("fsdp_config", "FSDP_Config")
        .replace("offload_params", "Offload_Params"),
        VERSION_1.replace("Block,Embedding", "\n  - Block\n  - Embedding"),
        VERSION_1.replace("sharding_strategy: 5", "reshard_after_forward: _HYBRID_SHARD_ZERO2"),
        VERSION_1.replace(": ", ":\xa0").rstrip(),
        VERSION_1.replace("params: true", "params: &yes true").replace("checkpointing: true", "checkpointing: *yes"),
    ],
    ids=[
        "plain",
        "bom and crlf",
        "utf-16",
        "spaces",
        "quotes",
        "no prefix",
        "list",
        "wizard",
        "no-break spaces",
        "anchor",
    ],
)
def test_a_file_means_the_same_however_it_was_saved(text):
    assert read(text) == EXPECTED


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("fsdp_config: {fsdp_version: 1}", {}),
        (
            "fsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: false}",
            {"sharding_strategy": "SHARD_GRAD_OP", "state_dict_type": "sharded"},
        ),
        (
            "fsdp_config: {version: 2, sharding_strategy: HYBRID_SHARD, state_dict_type: 1}",
            {"sharding_strategy": "HYBRID_SHARD"},
        ),
        ("fsdp_config: {auto_wrap_policy: SIZE_BASED_WRAP, min_num_params: 1e6}", {"auto_wrap_policy": 10**6}),
        ("fsdp_config: {auto_wrap_policy: SIZE_BASED_WRAP, min_num_params: 0}", {}),
        (
            "fsdp_config: {auto_wrap_policy: TRANSFORMER_BASED_WRAP, ignored_modules: 'head.*'}",
            {"auto_wrap_policy": "auto", "ignored_modules": "head.*"},
        ),
        (
            "parallelism_config: {parallelism_config_dp_replicate_size: 2, parallelism_config_dp_shard_size: 4, parallelism_config_tp_size: 1}",
            {"sharding_strategy": "HYBRID_SHARD", "replicate_size": 2, "shard_size": 4},
        ),
        (
            "parallelism_config: {parallelism_config_dp_replicate_size: 2, parallelism_config_dp_shard_size: 2, parallelism_config_tp_size: 2}",
            {"sharding_strategy": "HYBRID_SHARD", "replicate_size": 2, "shard_size": 2, "tensor_parallel_size": 2},
        ),
    ],
)
def test_settings_are_mapped(text, expected):
    assert read(text) == {
        "sharding_strategy": "FULL_SHARD",
        "auto_wrap_policy": None,
        "state_dict_type": "full",
        **expected,
    }


def test_arguments_beat_the_file():
    found = read(
        "parallelism_config: {dp_replicate_size: 1, dp_shard_size: 8}", shard_size=2, state_dict_type="sharded"
    )
    assert found == {
        "sharding_strategy": "HYBRID_SHARD",
        "auto_wrap_policy": None,
        "shard_size": 2,
        "state_dict_type": "sharded",
    }


def test_the_environment_is_read_only_without_a_path(monkeypatch):
    with pytest.raises(ValueError, match="no `FSDP_"):
        HSDPStrategy.from_accelerate()
    monkeypatch.setenv("FSDP_AUTO_WRAP_POLICY", "TRANSFORMER_BASED_WRAP")
    monkeypatch.setenv("FSDP_TRANSFORMER_CLS_TO_WRAP", "Linear")
    monkeypatch.setenv("PARALLELISM_CONFIG_DP_REPLICATE_SIZE", "4")
    strategy = HSDPStrategy.from_accelerate()
    assert (strategy.settings.sharding.wrap_policy, mesh_shape(strategy.settings.mesh, 4, 4)) == (["Linear"], (4, 1))
    assert read(VERSION_1) == EXPECTED
    assert HSDPStrategy().settings.sharding.wrap_policy == "auto"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "FULL_SHARD"),
        (["--fsdp_sharding_strategy=SHARD_GRAD_OP"], "SHARD_GRAD_OP"),
        (["--fsdp_sharding_strategy=HYBRID_SHARD_ZERO2"], "HYBRID_SHARD_ZERO2"),
        (["--fsdp_sharding_strategy=HYBRID_SHARD"], "HYBRID_SHARD"),
        (["--fsdp_reshard_after_forward=HYBRID_SHARD_ZERO2"], "HYBRID_SHARD_ZERO2"),
        (["--fsdp_version=2"], "FULL_SHARD"),
        (["--fsdp_version=2", "--fsdp_reshard_after_forward=false"], "SHARD_GRAD_OP"),
    ],
)
def test_the_launchers_defaults_do_not_override_what_the_user_chose(flags, expected):
    parser = pytest.importorskip("accelerate.commands.launch").launch_command_parser()
    job = ["--use_fsdp", "--num_processes=2", "--num_machines=1", "--mixed_precision=no", "--dynamo_backend=no"]
    arguments = parser.parse_args([*job, f"--main_process_port={free_port()}", *flags, "train.py"])
    with mock.patch.dict(os.environ, pytest.importorskip("accelerate.utils").prepare_multi_gpu_env(arguments)):
        assert accelerate_arguments(None, {})["sharding_strategy"] == expected


def test_it_says_what_it_did():
    with logged() as lines:
        read(VERSION_1)
    said = "\n".join(lines)
    assert "Mapped: sharding_strategy='HYBRID_SHARD_ZERO2'" in said
    assert "use_orig_params (parameters always keep their names), fsdp_made_up" in said
    assert "Set on the Trainer: precision='32-true', num_nodes=2, devices=8" in said


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "\nparallelism_config:\n  parallelism_config_cp_size: 2",
            "line 3: `parallelism_config_cp_size` is '2', but .* no context parallelism",
        ),
        (VERSION_1.replace("false", "maybe"), "line 10: `fsdp_offload_params` must be true or false"),
        (VERSION_1.replace(": 5", ": HYBRID"), "line 6: `fsdp_sharding_strategy` must be one of"),
        (VERSION_1 + "  offload_params: true", "line 15: .* line 10 gives 'false'"),
        (VERSION_1 + "fsdp_forward_prefetch: true", "line 15: .*outside its section"),
        (VERSION_1.replace("  fsdp_use", "\tfsdp_use"), "line 12: this is not valid YAML"),
        (VERSION_1.replace(": no", ": fp8"), "line 2: `mixed_precision` is 'fp8'"),
        (VERSION_1.replace(": FSDP", ": DEEPSPEED"), "line 1: .*only FSDP"),
        ("distributed_type: MULTI_GPU", "no `fsdp_config`"),
        ("", "line 1: an Accelerate config must be a mapping"),
        ("a: " + "[" * 100_000, "line 1: nesting must be at most 8 deep"),
        ("#" * 2**18 + "\n", "at most 256 kB"),
        (f"a: &a {'x' * 120_000}\nb: [{'*a,' * 40_000}]", r"line 2: aliases must stand for at most .* `\*a`"),
        ("a: &a [x, *a]", "line 1: the alias .* must not be inside"),
        ("a: *b", "line 1: this is not valid YAML: found undefined alias"),
        ((VERSION_1 + "# café\n").encode("cp1252"), "line 15: this is not utf-8 text. Save the file as UTF-8"),
        ("# ééééé\na: 1\nb: \x1b", r"line 3: YAML does not allow the character U\+001B"),
    ],
    ids=lambda value: value[-20:],
)
def test_what_cannot_be_honoured_names_its_line(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_the_strategy_trains():
    Path("config.yaml").write_text(VERSION_1)
    found = run(lambda: fit(trainer_for(HSDPStrategy.from_accelerate("config.yaml", **placement("cpu"))), Net()), 2)
    assert_close(found[0], alone("cpu", Net()))

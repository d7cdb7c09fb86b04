"""Every spelling of every option, and what each option does."""

import inspect
import re
from datetime import timedelta

import pytest
import torch
import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import FSDPStrategy, Strategy
from torch import nn
from torch.distributed import fsdp

from lightning_hsdp import DiLoCo, HSDPStrategy, fabric
from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.cli.models import instantiate
from lightning_hsdp.config.options import Dtypes
from tests.ranks import run, run_fresh
from tests.support import STAY_SHARDED, Block, Net, fit, hsdp, logged, placement, rank, traffic_of_steps, trainer_for


def settings(strategy):
    return strategy.settings, strategy.sharding_strategy


def from_yaml(argument, text):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--strategy", type=str | Strategy)
    config = parser.parse_string(
        f"strategy: {{class_path: lightning_hsdp.HSDPStrategy, init_args: {{{argument}: {text}}}}}"
    )
    saved = parser.dump(config, skip_none=False)  # As SaveConfigCallback writes it.
    return instantiate(parser, parser.parse_object(yaml.safe_load(saved))).strategy


# The argument, Python spellings of one value, and YAML spellings of it.
SPELLINGS = [
    ("shard_size", [4], ["4"]),
    ("device_mesh", [(2, 4), [2, 4]], ["[2, 4]"]),
    (
        "sharding_strategy",
        ["HYBRID_SHARD_ZERO2", "_hybrid_shard_zero2", 5, fsdp.ShardingStrategy._HYBRID_SHARD_ZERO2],
        ["5", "hybrid_shard_zero2"],
    ),
    ("sharding_strategy", ["NO_SHARD", 3, "3", fsdp.ShardingStrategy.NO_SHARD], ["No_Shard"]),
    ("auto_wrap_policy", [["Block", "Linear"], "Block, Linear", ("Linear", "Block")], ["[Block, Linear]"]),
    ("auto_wrap_policy", ["torch.nn.Linear"], ["torch.nn.Linear", "[torch.nn.Linear]"]),
    ("auto_wrap_policy", [Block, {Block}, [Block]], []),
    ("auto_wrap_policy", [1000, "1000"], ["1000"]),
    ("auto_wrap_policy", [None], ["null"]),
    ("activation_checkpointing_policy", ["auto", "AUTO"], ["auto"]),
    ("activation_checkpointing", [True, "auto"], ["true"]),
    ("cpu_offload", [True, fsdp.CPUOffload(True), fsdp.CPUOffloadPolicy()], ["true"]),
    (
        "mixed_precision",
        [fsdp.MixedPrecision(torch.bfloat16, torch.float32), fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)],
        ["{param_dtype: bf16, reduce_dtype: torch.float32}"],
    ),
    ("backward_prefetch", [None, "NO_PREFETCH", "no_prefetch"], ["null", "NO_PREFETCH"]),
    ("forward_prefetch", [True], ["true"]),
    ("accumulate_unsharded", [True], ["true"]),
    ("find_unused_parameters", [True], ["true"]),
    ("replica_sync", ["int8", "INT8"], ["int8"]),
    (
        "replica_sync",
        [DiLoCo(5, wire="BF16"), {"every": 5, "wire": "bf16"}],
        ["{every: 5, wire: bf16}", "{class_path: lightning_hsdp.DiLoCo, init_args: {every: 5, wire: bf16}}"],
    ),
    ("state_dict_type", ["sharded", "SHARDED_STATE_DICT", 3, fsdp.StateDictType.SHARDED_STATE_DICT], ["sharded", "3"]),
    ("async_save", [True], ["true"]),
    ("broadcast_buffers", [False], ["false"]),
    ("forward_sync_buffers", [False], ["false"]),
    ("unshard_after_run", [True], ["true"]),
    ("unshard_after_run", [False], ["false"]),
    ("weights_only", [False], ["false"]),
    ("ignored_modules", ["head", ["head"]], ["head", "[head]"]),
    ("timeout", [timedelta(hours=1), 3600], ["3600", "'1:00:00'", "1:00:00"]),
    ("stuck_exit_delay", [timedelta(minutes=2), 120], ["120", "'0:02:00'"]),
    ("stuck_exit_delay", [None], ["null"]),
]


@pytest.mark.parametrize(("argument", "values", "texts"), SPELLINGS, ids=[row[0] for row in SPELLINGS])
def test_spellings_mean_the_same(argument, values, texts):
    strategies = [HSDPStrategy(**{argument: value}) for value in values] + [from_yaml(argument, text) for text in texts]
    assert all(settings(strategy) == settings(strategies[0]) for strategy in strategies)
    assert settings(strategies[0]) != settings(HSDPStrategy())


@pytest.mark.parametrize("cls", [HSDPStrategy, fabric.HSDPStrategy])
def test_a_subclass_passes_arguments_on_by_position_by_name_and_from_yaml(cls):
    class Own(cls):
        def __init__(self, label: str = "", **kwargs):
            super().__init__(**kwargs)

    assert cls(2, 3).settings == Own(shard_size=2, replicate_size=3).settings != cls().settings
    with pytest.raises(TypeError):
        cls(2, 3, (3, 2))
    own, foreign = ("precision_plugin", "precision")[:: 1 if cls is HSDPStrategy else -1]
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{foreign}'"):
        cls(**{foreign: None})
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(Own, "strategy")
    parsed = parser.parse_string("strategy: {label: a, shard_size: 2, broadcast_buffers: false}").strategy
    assert parsed.shard_size == 2 and parsed.broadcast_buffers is False and own in parsed


def test_a_subclass_may_choose_the_backend_as_under_lightnings_strategies():
    class Choosing(HSDPStrategy):
        def _get_process_group_backend(self):
            return "cpu:gloo"

    def body():
        fit(trainer_for(Choosing(2, **placement("cpu"))), Net(), 1)
        return torch.distributed.get_backend()

    assert run_fresh(body, 2) == ["cpu:gloo"] * 2


def test_the_docstring_describes_every_argument():
    assert re.findall(r"^ {4}(\w+): ", inspect.getdoc(HSDPStrategy), re.M) == list(
        inspect.signature(HSDPStrategy).parameters
    )


def test_the_name_needs_no_gpu_and_is_an_fsdp_strategy():
    strategy = Trainer(strategy="hsdp", accelerator="cpu", devices=2, precision="64-true").strategy
    assert isinstance(strategy, HSDPStrategy) and isinstance(strategy, FSDPStrategy)
    assert strategy.precision_plugin.precision == "64-true"
    assert "hsdp" not in FSDPStrategy.get_registered_strategies()
    assert HSDPStrategy(mixed_precision={"param_dtype": "fp16"}).settings.mixed_precision == Dtypes(
        torch.float16, torch.float16
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shard_size": 0}, "`shard_size` must be a whole number of at least 1, but is 0"),
        ({"replicate_size": 2.0}, "`replicate_size` must be a whole number"),
        (
            {"shard_size": 2, "device_mesh": (2, 4)},
            r"`shard_size` must agree with `device_mesh`, whose sizes are \(2, 4\)",
        ),
        ({"device_mesh": (2, 2, 2)}, "`device_mesh` must be a"),
        ({"device_mesh": (2, 2), "process_group": print}, "Give only one"),
        ({"sharding_strategy": "HYBRID"}, r"FULL_SHARD \(1\).*HYBRID_SHARD_ZERO2 \(5\), but is 'HYBRID'"),
        ({"sharding_strategy": 6}, "but is 6"),
        ({"backward_prefetch": "PRE"}, "BACKWARD_PRE"),
        ({"state_dict_type": fsdp.StateDictType.LOCAL_STATE_DICT}, "'full' .* or 'sharded'"),
        ({"auto_wrap_policy": 0.5}, "`auto_wrap_policy` must be"),
        ({"auto_wrap_policy": nn.Linear(1, 1)}, "`auto_wrap_policy` must be"),
        ({"cpu_offload": "no"}, "`cpu_offload` must be True or False"),
        ({"mixed_precision": {"param_dtype": "bf8"}}, "`mixed_precision.param_dtype` must be one of bfloat16"),
        ({"replica_sync": "int2"}, "'fp32', 'bf16', 'int8', 'int4' or a DiLoCo"),
        *(
            ({"replica_sync": {"every": 5, "delay": delay}}, "`delay` must be a whole number of at least 0 and below")
            for delay in (-1, 5, 1.0, True, None)
        ),
        ({"replica_sync": {"every": 0}}, "`every` must be a whole number of at least 1"),
        ({"replica_sync": {"outer_momentum": 1}}, "`outer_momentum` must be"),
        ({"replica_sync": {"wire": "fp8"}}, "`wire` must be one of"),
        ({"unshard_after_run": 1}, "`unshard_after_run` must be 'auto', True or False, but is 1"),
        ({"timeout": -1}, "`timeout` must be a positive"),
        ({"timeout": float("inf")}, "`timeout` must be a positive"),
        ({"stuck_exit_delay": 0}, "`stuck_exit_delay` must be a positive timedelta or number of seconds, but is 0"),
        ({"stuck_exit_delay": False}, "`stuck_exit_delay` must be a positive"),
        ({"ignored_modules": "("}, "`ignored_modules` must be a regular expression"),
        ({"device_id": 0}, r"Trainer\(devices="),
        ({"activation_checkpointing": Block, "activation_checkpointing_policy": Block}, "Give only one"),
    ],
)
def test_bad_values_are_refused_at_once(arguments, message):
    with pytest.raises(ValueError, match=message):
        HSDPStrategy(**arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {"backward_prefetch": fsdp.BackwardPrefetch.BACKWARD_POST},
        {"use_orig_params": False},
        {"sync_module_states": False},
        {"limit_all_gathers": False},
        {"mixed_precision": fsdp.MixedPrecision(buffer_dtype=torch.bfloat16)},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_an_option_without_effect_says_so(arguments):
    with pytest.warns(UserWarning, match=next(iter(arguments))):
        HSDPStrategy(**arguments)


@pytest.mark.quick
def test_collectives_of_one_optimizer_step(device):
    """The model has three blocks, and a root that stays gathered until backward and whose head is reduced apart."""
    zero2 = {"sharding_strategy": "HYBRID_SHARD_ZERO2"}
    cases = [  # Shard size, options, micro-batches -> gathers, reduce-scatters, all-reduces.
        ((2, {}, 1), (7, 5, 5)),
        ((2, zero2, 1), (4, 5, 5)),
        ((2, {}, 4), (28, 17, 5)),
        ((2, {"accumulate_unsharded": True}, 4), (28, 5, 5)),
        ((2, {"accumulate_unsharded": True, **zero2}, 4), (4, 5, 5)),
        ((2, {"auto_wrap_policy": None}, 1), (1, 1, 1)),
        ((4, {"sharding_strategy": "FULL_SHARD"}, 1), (7, 5, 0)),
        ((4, {"sharding_strategy": "SHARD_GRAD_OP"}, 1), (4, 5, 0)),
        ((1, {"sharding_strategy": "NO_SHARD"}, 4), (0, 0, 5)),
    ]

    def body():
        for (shard_size, options, micro_batches), expected in cases:
            trainer = hsdp(device, shard_size, options, accumulate_grad_batches=micro_batches)
            with traffic_of_steps(trainer) as traffic:
                fit(trainer, Net(), micro_batches)
            assert tuple(traffic.counts()[kind] for kind in ("allgather", "reduce_scatter", "allreduce")) == expected, (
                options
            )
            mesh = trainer.strategy.device_mesh.mesh
            row, column = tuple(mesh[rank() // shard_size].tolist()), tuple(mesh[:, rank() % shard_size].tolist())
            assert all(
                ranks == (column if kind == "allreduce" else row) for kind, ranks, size, _ in traffic.log if size > 8
            )

    run(body)


@pytest.mark.parametrize("tied", [False, True])
def test_an_untied_head_crosses_the_link_before_the_blocks(device, tied):
    def body():
        trainer, model = hsdp(device), Net(width=16, tied=tied)
        with traffic_of_steps(trainer) as traffic:
            fit(trainer, model, 1)
        return [size // 4 for kind, _, size, _ in traffic.log if kind == "allreduce" and size > 8]

    # Of the 11 rows of the embedding and the head, each of two ranks holds 6.
    embedding, bias, blocks = 6 * 16, 6, [sum(param.numel() for param in Block(16).parameters()) // 2] * 3
    assert run(body)[0] == ([*blocks, embedding + bias] if tied else [embedding + bias, *blocks, embedding])


def test_prefetch_moves_gathers_earlier(device):
    def body():
        def order(options):
            trainer, model = hsdp(device, 2, options), Net()
            with traffic_of_steps(trainer) as traffic:
                for block in model.blocks:
                    block.up.register_forward_hook(lambda *_: traffic.log.append(("forward", (), 9, None)))
                fit(trainer, model, 1)
            return "".join(kind[0] for kind, _, size, _ in traffic.log if size > 8)

        return order({}), order({"forward_prefetch": True}), order({"backward_prefetch": None})

    # a: all-gather, f: a block's forward, r: reduce-scatter. The first of those is the head's.
    assert run(body, 2)[0] == ("aafafafarararrr", "aaafaffarararrr", "aafafafrarararr")


def test_gradients_stay_sharded_while_they_accumulate(device):
    class Watching(Net):
        def on_after_backward(self):
            self.gradient_sizes.append(sum(local(p.grad).numel() for p in self.parameters() if p.grad is not None))

    def body():
        model = Watching(width=8)
        model.gradient_sizes = []
        fit(hsdp(device, 2, STAY_SHARDED, accumulate_grad_batches=2), model, 2)
        return model.gradient_sizes, sum(local(param).numel() for param in model.parameters())

    results = run(body)
    assert all(sizes == [share, share] for sizes, share in results)
    assert results[0][1] + results[1][1] == sum(param.numel() for param in Net(width=8).parameters())


def test_activation_checkpointing_recomputes_and_keeps_names(device):
    def body():
        found = []
        for policy in (None, "auto", "Linear"):
            model, calls = Net(), []
            model.blocks[0].up.forward = lambda x, up=model.blocks[0].up, calls=calls: (
                calls.append(0) or nn.Linear.forward(up, x)
            )
            names = list(fit(hsdp(device, 2, {"activation_checkpointing_policy": policy}), model, 1))
            assert names == list(Net().state_dict()) and isinstance(model.blocks[0], Block)
            found.append(len(calls))
        return found

    assert run(body, 2)[0] == [1, 2, 2]


def test_start_up_describes_the_layout_once():
    def body():
        with logged() as lines:
            fit(hsdp("cpu"), Net(width=8), 1)
        return [line for line in lines if line.startswith("HSDP")]

    first, *others = run(body, nodes=2)
    assert others == [[], [], []]
    assert first[0].split("\n") == [
        "HSDP mesh: 2 x 2 (replicate x shard) on cpu",
        "  Shard groups: ranks 0-1 | ranks 2-3",
        "  Units: 3 x Block, the root (187 parameters)",
        "  Parameters per rank: 546 of 1,075",
    ]

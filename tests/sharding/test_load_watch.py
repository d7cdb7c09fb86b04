"""`pretrained` tells loaded weights from random ones without a trace in torch, and refuses where it cannot tell."""

import copy
import gc
import pickle
import warnings
from pathlib import Path

import peft
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from lightning_hsdp import HSDPStrategy, load_from_checkpoint
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights.registration import on_new_parameter
from tests.adapters.ways import fabric_for
from tests.ranks import command, run, run_fresh
from tests.sharding.test_transformers import Wrapper, build, data, logits, on_meta
from tests.support import QUIET, Net, assert_close, assert_equal, batches, hsdp, loader, rank, weights

FILES = {"pretrained": "net.safetensors"}
REFUSAL = "older than the strategy: .* Create the strategy before the model, .* leave out `pretrained`"
STORED, MINE, RANDOM = 1, 2, 3


@pytest.fixture
def files():
    save_file(Net(seed=STORED).state_dict(), "net.safetensors")


def loaded(model):
    model.load_state_dict(Net(seed=MINE).state_dict())
    return model


def after_set_up(trainer, model):
    trainer.validate(model, loader(batches(1)), verbose=False)
    return weights(model)


def assert_seeds(found, seeds):
    assert_equal(found, [weights(Net(seed=seed)) for seed in seeds])


def torchs_functions():
    return [*vars(nn.Module).values(), *vars(copy).values(), *vars(nn.init).values()]


def test_a_model_that_is_built_after_the_strategy_keeps_only_what_was_loaded(files):
    def body():
        trainer = hsdp("cpu", 2, FILES)
        models = [Net(seed=RANDOM), loaded(Net())]
        models += [copy.deepcopy(model) for model in models]
        assert not any(b"hsdp" in pickle.dumps(model) for model in models)
        found = [after_set_up(trainer, model) for model in models]

        half_loaded = Net(seed=RANDOM)
        half_loaded.head.load_state_dict(Net(seed=MINE).head.state_dict())
        expected = Net(seed=STORED)
        expected.head = Net(seed=MINE).head
        assert_equal(after_set_up(trainer, half_loaded), weights(expected))
        return found

    assert_seeds(run_fresh(body, 2)[1], [STORED, MINE, STORED, MINE])


def test_fabric_keeps_only_what_was_loaded(files):
    def body():
        fabric = fabric_for("cpu", 2, {"pretrained": {"0": "net.safetensors"}})
        models = [nn.Sequential(net) for net in (Net(seed=RANDOM), loaded(Net()))]
        return [weights(fabric.setup(model).module[0]) for model in models]

    assert_seeds(run_fresh(body, 2)[1], [STORED, MINE])


def test_values_that_are_older_than_the_strategy_are_never_replaced(files):
    def body():
        hsdp("cpu", 2, max_steps=1).fit(trained := Net(), loader(batches(1)))
        expected = weights(trained)
        gc.collect()
        with torch.device("meta"):
            empty = Net()
            unknown = [Net(), Net()]
        if rank() == 0:
            unknown = [Net(seed=MINE), loaded(Net())]
        as_stored = Net(seed=STORED)

        keeps_watch = HSDPStrategy(**FILES)
        for model in (*unknown, copy.deepcopy(unknown[1])):
            with pytest.raises(ValueError, match=REFUSAL):
                after_set_up(hsdp("cpu", 2, FILES), model)
        del keeps_watch
        assert_equal(after_set_up(hsdp("cpu", 2, FILES), trained), expected)
        with_files = [after_set_up(hsdp("cpu", 2, FILES), model) for model in (empty, as_stored)]
        return [*with_files, after_set_up(hsdp("cpu", 2), unknown[1])]

    assert_seeds(run_fresh(body, 2)[1], [STORED, STORED, MINE])


def test_weights_from_our_loader_and_from_transformers_are_kept_whatever_came_first(files):
    build("llama", 1).save_pretrained("base")
    build("llama", 2).save_pretrained("mine")

    def body():
        after_set_up(saving := hsdp("cpu", 1), Net(seed=MINE))
        saving.save_checkpoint("mine.ckpt")
        net = load_from_checkpoint(Net, "mine.ckpt")
        llama = type(build("llama")).from_pretrained("mine")
        assert_seeds([after_set_up(hsdp("cpu", 1, FILES), net)], [MINE])
        hsdp("cpu", 1, {"pretrained": "base"}).predict(Wrapper(lambda: llama), data("llama"))
        assert_equal(weights(llama), weights(build("llama", 2)))

    run_fresh(body, 1)


def test_an_adapter_that_is_older_than_the_strategy_is_not_started_again():
    build("llama", 1).save_pretrained("base")
    peft.get_peft_model(build("llama", 1), peft.LoraConfig(r=2, use_dora=True)).save_pretrained("dora")

    def body():
        def start(model):
            return hsdp("cpu", 1, {"pretrained": "base"}).predict(Wrapper(lambda: model), data("llama"))

        empty = on_meta(lambda: build("llama"))
        moved = peft.PeftModel.from_pretrained(empty(), "dora", low_cpu_mem_usage=True)
        real = peft.PeftModel.from_pretrained(build("llama", 1), "dora")
        new = on_meta(lambda: peft.get_peft_model(build("llama"), peft.LoraConfig(r=2)))()
        with pytest.raises(ValueError, match="lost any values that you loaded into them: .*lora_"):
            start(moved)
        with pytest.raises(ValueError, match="older than the strategy: .*lora_"):
            start(real)
        assert_close(start(new), logits(build("llama", 1), "llama"))

    run_fresh(body, 1)


def test_the_watch_lasts_as_long_as_a_strategy_needs_it():
    def body():
        before = torchs_functions()
        trainer = hsdp("cpu", 1)
        assert torchs_functions() != before
        after_set_up(trainer, Net())
        with trainer.init_module():
            Net()
        assert torchs_functions() == before

        strategy = pickle.loads(pickle.dumps(HSDPStrategy(**FILES)))
        gc.collect()
        assert torchs_functions() != before
        del strategy
        gc.collect()
        assert torchs_functions() == before

        with trainer.init_module(empty_init=True):
            model = Net()
        filters = list(warnings.filters)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            loaded(model)
        loaded(model)
        assert warnings.filters == filters
        assert_seeds([after_set_up(trainer, model)], [MINE])
        assert torchs_functions() == before

    run_fresh(body, 1)


def empty_net(cls=Net):
    with torch.device("meta"):
        return cls()


def test_a_load_into_a_meta_model_is_refused_once_a_strategy_exists():
    class LoadsInHook(Net):
        def setup(self, stage):
            loaded(self)

    def body():
        older = empty_net()
        trainers = [hsdp("cpu", 2) for _ in range(3)]
        for trainer, model in zip(trainers, (loaded(older), loaded(empty_net()), empty_net(LoadsInHook)), strict=True):
            with pytest.raises(ValueError, match="keep no values"):
                after_set_up(trainer, model)

    run_fresh(body, 2)


def through_a_wrapper(model):
    model.blocks[1] = checkpoint_wrapper(model.blocks[1])
    return loaded(model)


def with_renamed_keys(model):
    def rename(module, state, *_):
        for key in list(state):
            state[key.removeprefix("old.")] = state.pop(key)

    with model.register_load_state_dict_pre_hook(rename):
        model.load_state_dict(Net(seed=MINE).state_dict(prefix="old."))
    return model


def despite_an_error(model):
    with pytest.raises(RuntimeError, match="Unexpected key"):
        model.load_state_dict({**Net(seed=MINE).state_dict(), "extra": torch.ones(1)})
    return model


class OwnLoader(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *_):
        for name, param in self.named_parameters():
            param.detach().copy_(state[prefix + name])


def by_its_own_loader(model):
    model.head.__class__ = OwnLoader
    return loaded(model)


@pytest.mark.parametrize("load", [through_a_wrapper, with_renamed_keys, despite_an_error, by_its_own_loader])
def test_a_load_is_seen_however_its_keys_reach_the_tensors(files, load):
    def body():
        trainer = hsdp("cpu", 1, FILES)
        found = after_set_up(trainer, load(Net(seed=RANDOM)))
        with pytest.raises(ValueError, match="keep no values"):
            after_set_up(hsdp("cpu", 1), load(empty_net()))
        return [found]

    assert_seeds(run(body, 1)[0], [MINE])


def test_a_tensor_that_a_failed_load_has_skipped_is_still_filled(files):
    def body():
        trainer = hsdp("cpu", 1, FILES)
        model = Net(seed=RANDOM)
        with pytest.raises(RuntimeError, match="size mismatch"):
            model.load_state_dict({"head.bias": torch.ones(2)}, strict=False)
        return [after_set_up(trainer, model)]

    assert_seeds(run(body, 1)[0], [STORED])


def test_a_pickle_remembers_a_lost_load():
    def body():
        trainer = hsdp("cpu", 1)
        with pytest.raises(ValueError, match="keep no values"):
            after_set_up(trainer, pickle.loads(pickle.dumps(loaded(empty_net()))))

    run(body, 1)


def test_the_watch_calls_no_method_of_a_module_that_is_loaded():
    def body():
        strategy = HSDPStrategy()
        layer = nn.Linear(2, 2)
        layer.parameters = layer.named_modules = None
        layer.load_state_dict({"weight": torch.eye(2), "bias": torch.ones(2)})
        del strategy
        return layer(torch.ones(2)).tolist()

    assert run(body, 1)[0] == [2, 2]


@pytest.mark.quick
def test_compiled_code_may_build_a_module_under_the_watch():
    def loss(x):
        return nn.BCEWithLogitsLoss()(nn.LayerNorm(3, elementwise_affine=False)(x), x.sigmoid())

    def body():
        strategy = HSDPStrategy()
        found = torch.compile(loss, backend="eager", fullgraph=True)(torch.arange(3.0))
        del strategy
        return found

    assert_close(run(body, 1)[0], loss(torch.arange(3.0)))


def test_fabric_refuses_a_load_into_any_of_its_meta_models():
    def body():
        fabric = fabric_for("cpu", 2)
        fabric.setup(nn.Sequential(Net()))
        with pytest.raises(ValueError, match="keep no values"):
            fabric.setup(nn.Sequential(loaded(empty_net())))

    run_fresh(body, 2)


def test_a_registration_hook_may_end_while_the_hooks_run():
    def body():
        names = []
        with Patches() as first, Patches() as second:
            on_new_parameter(lambda module, name, tensor: first.close() or tensor, first)
            on_new_parameter(lambda module, name, tensor: names.append(name) or tensor, second)
            nn.Linear(2, 2)
        return names

    assert run(body, 1)[0] == ["weight", "bias"]


def test_compiled_code_may_assign_a_buffer_under_the_watch():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            self.total = self.total + x
            self.register_buffer("last", x * 2)
            return self.total

    def body():
        strategy = HSDPStrategy(**FILES)
        compiled = torch.compile(Counter(), backend="eager", fullgraph=True)
        totals = [compiled(torch.ones(2)).tolist() for _ in range(2)]
        del strategy
        return totals

    assert run(body, 1)[0] == [[1, 1], [2, 2]]


def test_lightning_cli_builds_the_strategy_before_the_model(files):
    class Random(Net):
        def __init__(self):
            super().__init__(seed=RANDOM)

    def body():
        strategy = ["--trainer.strategy=lightning_hsdp.HSDPStrategy", "--trainer.strategy.pretrained=net.safetensors"]
        defaults = {"accelerator": "cpu", "devices": 1, **QUIET}
        cli = LightningCLI(Random, args=strategy, run=False, save_config_callback=None, trainer_defaults=defaults)
        return [after_set_up(cli.trainer, cli.model)]

    assert_seeds(run_fresh(body, 1)[0], [STORED])


SPAWNING = """
import lightning as L, torch
from lightning_hsdp import HSDPStrategy
from tests.support import QUIET, Net, batches, loader

class Still(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)

if __name__ == "__main__":
    strategy = HSDPStrategy(start_method="spawn", pretrained="net.safetensors")
    model = Still(seed=3)
    model.head.load_state_dict(Net(seed=2).head.state_dict())
    L.Trainer(accelerator="cpu", devices=1, strategy=strategy, max_steps=1, **QUIET).fit(model, loader(batches(1)))
    torch.save(model.state_dict(), "result.pt")
"""


@pytest.mark.slow
def test_a_spawned_rank_knows_what_its_parent_has_loaded(files):
    Path("script.py").write_text(SPAWNING)
    command("script.py")
    expected = Net(seed=STORED)
    expected.head = Net(seed=MINE).head
    assert_equal(dict(torch.load("result.pt")), weights(expected))

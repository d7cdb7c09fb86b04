"""What a model is good for once its run has ended."""

import copy
import gc
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import wrap

from lightning_hsdp import DiLoCo
from lightning_hsdp.callbacks import EMA
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.health.memory import free_host_memory
from lightning_hsdp.sharding import apply
from lightning_hsdp.trainer import unsharding
from tests.ranks import launch, run
from tests.support import (
    STAY_SHARDED,
    Net,
    Traffic,
    alone,
    assert_close,
    assert_equal,
    batches,
    ddp,
    fit,
    hsdp,
    loader,
    logged,
    rank,
    single,
    weights,
)

WHOLE = {"unshard_after_run": True}


@pytest.mark.quick
def test_a_run_leaves_a_plain_module_that_one_rank_can_use_and_ddp_can_train(device):
    def build():
        model = Net(tied=True, scalar=True)
        model.blocks[0].up.weight.tag = "kept"
        model.blocks[1].up.weight.register_hook(torch.zeros_like)
        return model

    def body():
        options = {"activation_checkpointing_policy": "auto"}
        trained = fit(hsdp(device, 2, options), model := build())
        assert {(type(param), param.device.type) for param in model.parameters()} == {(nn.Parameter, "cpu")}
        assert model.head.weight is model.embed.weight and model.blocks[0].up.weight.tag == "kept"
        for module, fresh in zip(model.modules(), build().modules(), strict=True):
            assert type(module) is type(fresh)
            assert vars(module).keys() - vars(fresh).keys() - {"_hsdp_given", "_hparams"} == set()
        gc.collect()
        assert not any(type(each) is ShardedModel and each.module is model for each in gc.get_objects())
        if rank() == 0:
            torch.save(model, "model.pt")
            loaded = torch.load("model.pt", weights_only=False)
            assert_equal(loaded(torch.arange(3)), copy.deepcopy(model)(torch.arange(3)))
            assert_equal(weights(loaded), trained)
        return fit(ddp(device), model)

    alone(device, expected := build())
    assert_close(run(body, 2)[0], alone(device, expected))


def test_the_model_stays_sharded_on_all_ranks_if_one_host_lacks_the_memory():
    whole_bytes = sum(param.nbytes for param in Net().parameters())

    def ends_whole(free, options):
        with mock.patch.object(unsharding, "free_host_memory", lambda: free if rank() == 3 else 2**40):
            fit(hsdp("cpu", 2, options), model := Net(), 1)
        return type(model.head.weight) is nn.Parameter

    def body():
        # Each node has two ranks, and half of its free memory is spared.
        cases = [(4 * whole_bytes, {}), (4 * whole_bytes - 1, {}), (0, WHOLE), (2**40, STAY_SHARDED)]
        with logged() as lines:
            return [ends_whole(*case) for case in cases], [line for line in lines if "stays sharded" in line]

    verdicts, lines = zip(*run(body, nodes=2), strict=True)
    assert verdicts == ([True, False, True, False],) * 4 and list(map(len, lines)) == [1, 0, 0, 0]
    assert "a node's 2 ranks would take 6.9 kB of the host's 13.7 kB of free memory" in lines[0][0]


@pytest.mark.parametrize(
    ("membership", "folder", "limit_file", "statistics"),
    [
        ("0::/job/step", "job", "memory.max", "anon 300\nfile 600\nshmem 100"),
        ("4:memory:/outside/the/container", "memory", "memory.limit_in_bytes", "total_cache 600\ntotal_rss 400"),
    ],
    ids=["v2", "v1"],
)
def test_free_memory_is_what_the_tightest_cgroup_leaves(tmp_path, membership, folder, limit_file, statistics):
    assert free_host_memory(tmp_path) > 2**20
    files = {
        "proc/self/cgroup": f"3:cpu,cpuacct:/\n{membership}\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        f"sys/fs/cgroup/{folder}/{limit_file}": "1000\n",
        f"sys/fs/cgroup/{folder}/memory.stat": statistics,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_host_memory(tmp_path) == 600


def test_a_test_after_fit_takes_one_more_gather_and_keeps_the_units_that_were_made_by_hand(device):
    class ByHand(Net):
        is_built = False

        def configure_model(self):
            if not self.is_built:
                wrap(self.blocks[0])
                fully_shard(self.blocks[2], mesh=self.device_mesh)
                self.is_built = True

    def gathered_and_broadcast(options):
        fit(trainer := hsdp(device, 2, options), model := ByHand(width=8), 1)
        with Traffic() as traffic, logged() as lines:
            trainer.test(model, loader(batches(1)), verbose=False)
        assert "Units: 2 x Block" in "".join(lines) or rank()
        return [sum(n for k, _, n, _ in traffic.log if k == kind and n > 8) for kind in ("allgather", "broadcast")]

    def body():
        return gathered_and_broadcast({}), gathered_and_broadcast(STAY_SHARDED)

    (gathered, broadcast), (gathered_before, broadcast_before) = run(body)[0]
    # For this kind of gather, the log has the size of the first rank's rows.
    one_gather = sum(param.chunk(2)[0].nbytes for param in Net(width=8).parameters())
    assert (gathered, broadcast) == (gathered_before + one_gather, broadcast_before)


@pytest.mark.parametrize("sync", [None, DiLoCo(2, wire="int8")], ids=["all-reduce", "DiLoCo"])
def test_fit_frees_the_device_and_a_test_after_it_needs_no_more_of_its_memory(sim, sync):
    def allocated():
        torch.zeros(1, device=f"{sim}:{rank()}")  # The simulator hears of freed memory at its next operation.
        return torch.sim.memory_allocated()

    def held_after_fit_and_peak_in_test(options):
        gc.collect()
        before = allocated()
        trainer, model = (
            hsdp(sim, 2, {"replica_sync": sync, **options}, precision="bf16-mixed"),
            Net(width=128, momentum=0),
        )
        trainer.fit(model, loader(batches(2)))
        held = allocated() - before
        torch.sim.reset_peak_memory_stats()
        trainer.test(model, loader(batches(1)), verbose=False)
        return held, torch.sim.max_memory_allocated() - before

    def body():
        return held_after_fit_and_peak_in_test({}), held_after_fit_and_peak_in_test(STAY_SHARDED)

    (held, peak), (_, peak_on_shards) = run(body)[0]
    assert held < 1000 and peak <= peak_on_shards


def test_the_next_run_starts_from_what_rank_zero_has_done_to_the_whole_model():
    def reorder(model):
        model.head.weight.data = model.head.weight.data.flip(0)

    def body():
        fit(hsdp("cpu"), model := Net(), 1)
        if rank() == 0:
            reorder(model)
        return fit(hsdp("cpu"), model, 1)

    alone("cpu", expected := Net(), 1)
    reorder(expected)
    assert_close(run(body), [alone("cpu", expected, 1)] * 4)


@pytest.mark.parametrize("sync", [None, DiLoCo(every=2)], ids=["all-reduce", "DiLoCo"])
@pytest.mark.slow
def test_checkpoints_from_after_an_unsharded_run_resume_exactly(device, kind, sync):
    def body():
        options = {"state_dict_type": kind, "replica_sync": sync}
        unbroken = fit(hsdp(device, 2, options, max_epochs=2), Net(optimizer="adamw"))
        trainer, model = hsdp(device, 2, options | WHOLE), Net(optimizer="adamw")
        fit(trainer, model)
        trainer.save_checkpoint("after-fit.ckpt")
        trainer.test(model, loader(batches(1)), verbose=False)
        trainer.save_checkpoint("after-test.ckpt")
        for path in ("after-fit.ckpt", "after-test.ckpt"):
            resumed = fit(hsdp(device, 2, options, max_epochs=2), Net(1, optimizer="adamw"), ckpt_path=path)
            assert_equal(resumed, unbroken)

    run(body)


def test_our_average_ends_up_in_the_unsharded_model_and_serves_a_later_test(device):
    def story(trainer, data):
        trainer.fit(model := Net(), data)
        return weights(model), trainer.test(model, data, verbose=False)

    found = run(lambda: story(hsdp(device, 2, WHOLE, callbacks=[EMA(0.5)]), loader(batches())), 2)[0]
    assert_close(found, story(single(device, callbacks=[EMA(0.5)]), loader(batches(4, 0, 1))))


def test_a_model_that_stays_sharded_says_what_it_cannot_do():
    def body():
        trained = fit(hsdp("cpu", 2, STAY_SHARDED), model := Net())
        assert_equal(weights(copy.deepcopy(model)), trained)
        if rank() == 0:
            assert model.head.weight.detach().cpu().clone().to_local().shape == (6, 7)
            with pytest.raises(RuntimeError, match=r"one has left.*unshard_after_run"):
                model.head.weight.norm()

    job = launch(body, 2)
    assert job.codes == [0, 0], job


def test_save_pretrained_works_on_one_rank_during_and_after_a_run_or_names_the_cure():
    transformers = pytest.importorskip("transformers")

    class Language(Net):
        def __init__(self):
            super(Net.__mro__[1], self).__init__()
            torch.manual_seed(0)
            self.optimizer_name, self.settings = "sgd", {}
            self.model = transformers.GPT2LMHeadModel(
                transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=2, n_head=2)
            )

        def loss(self, batch):
            return self.model(batch[0][None], labels=batch[0][None]).loss

        def on_train_end(self):
            if rank() == 0:
                self.model.save_pretrained("during")

    def body():
        fit(hsdp("cpu", 2, STAY_SHARDED), model := Language())
        with pytest.raises(RuntimeError, match=r"`save_pretrained` needs whole weights.*unshard_after_run"):
            model.model.save_pretrained("never")
        fit(hsdp("cpu", 2, WHOLE), model)
        if rank() == 0:
            model.model.save_pretrained("after")
        return weights(model.model)

    trained = run(body, 2)[0]
    for folder in ("during", "after"):
        assert_equal(weights(transformers.GPT2LMHeadModel.from_pretrained(folder)), trained)


def test_a_trainer_with_other_options_gathers_one_unit_at_a_time(device):
    def body():
        fit(hsdp(device, 2, STAY_SHARDED), model := Net())
        params, plain, shard_unit = list(model.parameters()), [], apply.shard_keeping_class

        def counting(*args, **kwargs):
            plain.append(sum(type(param) is nn.Parameter for param in model.parameters()))
            return shard_unit(*args, **kwargs)

        with pytest.raises(ValueError, match="matches none"):
            fit(hsdp(device, 4, {"auto_wrap_policy": "Blokc"}), model)
        apply.shard_keeping_class = counting
        trained = fit(hsdp(device, 4), model)
        assert plain == [6, 6, 6, 3] and sum(plain) == len(params)
        return trained

    alone(device, expected := Net())
    assert_close(run(body)[0], alone(device, expected))

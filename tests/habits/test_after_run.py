"""What a model is good for once its run has ended."""

import copy
import gc
import io

import pytest
import torch
from torch import nn

from lightning_hsdp import DiLoCo
from lightning_hsdp.callbacks import EMA
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.sharding import apply
from tests.ranks import run, run_fresh
from tests.support import Net, alone, assert_close, assert_equal, batches, ddp, fit, hsdp, loader, rank, single, weights

WHOLE = {"unshard_after_run": True}


@pytest.mark.quick
def test_unshard_after_run_leaves_a_plain_module_that_one_rank_can_use_and_ddp_can_train(device):
    def build():
        model = Net(tied=True, scalar=True)
        model.blocks[0].up.weight.tag = "kept"
        model.blocks[1].up.weight.register_hook(torch.zeros_like)
        return model

    def body():
        options = {**WHOLE, "activation_checkpointing_policy": "auto"}
        trained = fit(hsdp(device, 2, options), model := build())
        assert {(type(param), param.device.type) for param in model.parameters()} == {(nn.Parameter, "cpu")}
        assert model.head.weight is model.embed.weight and model.blocks[0].up.weight.tag == "kept"
        for module, fresh in zip(model.modules(), build().modules(), strict=True):
            assert type(module) is type(fresh)
            assert vars(module).keys() - vars(fresh).keys() - {"_hsdp_given", "_hparams"} == set()
        gc.collect()
        assert not any(type(each) is ShardedModel for each in gc.get_objects())
        if rank() == 0:
            torch.save(model, "model.pt")
            loaded = torch.load("model.pt", weights_only=False)
            assert_equal(loaded(torch.arange(3)), copy.deepcopy(model)(torch.arange(3)))
            assert_equal(weights(loaded), trained)
        return fit(ddp(device), model)

    alone(device, expected := build())
    assert_close(run(body, 2)[0], alone(device, expected))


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
        trained = fit(hsdp("cpu"), model := Net())
        with pytest.warns(UserWarning, match="only this rank's part.*unshard_after_run"):
            torch.save(model.state_dict(), io.BytesIO())
        assert_equal(weights(copy.deepcopy(model)), trained)
        if rank() == 0:
            assert model.head.weight.detach().cpu().clone().to_local().shape == (6, 7)
            with pytest.raises(RuntimeError, match=r"one has left.*unshard_after_run"):
                model.head.weight.norm()

    run_fresh(body, 2)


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
        fit(hsdp("cpu"), model := Language())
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
        fit(hsdp(device), model := Net())
        params, plain, shard_unit = list(model.parameters()), [], apply.fully_shard

        def counting(*args, **kwargs):
            plain.append(sum(type(param) is nn.Parameter for param in model.parameters()))
            return shard_unit(*args, **kwargs)

        with pytest.raises(ValueError, match="matches none"):
            fit(hsdp(device, 4, {"auto_wrap_policy": "Blokc"}), model)
        apply.fully_shard = counting
        trained = fit(hsdp(device, 4), model)
        assert plain == [6, 6, 6, 3] and sum(plain) == len(params)
        return trained

    alone(device, expected := Net())
    assert_close(run(body)[0], alone(device, expected))

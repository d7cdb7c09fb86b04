"""Ordinary Lightning code runs unchanged, or fails with its cause and cure."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint, ModelSummary, TQDMProgressBar
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import wrap
from torchmetrics.classification import MulticlassAccuracy

from lightning_hsdp._torch.fsdp2.modules import state_of
from lightning_hsdp.callbacks import Monitor
from tests.health.test_messages import with_trainer
from tests.ranks import launch, run, run_fresh
from tests.support import (
    STAY_SHARDED,
    Block,
    Net,
    alone,
    assert_close,
    assert_equal,
    batches,
    fit,
    hsdp,
    loader,
    rank,
    single,
    weights,
)


class Measured(Net):
    def __init__(self):
        super().__init__(tied=True)
        self.accuracy = MulticlassAccuracy(11, average="micro")
        self.example_input_array = torch.zeros(2, dtype=torch.long)

    def validation_step(self, batch, index):
        super().validation_step(batch, index)
        self.accuracy.update(self.head(self.features(batch[0])), batch[1])
        self.log("accuracy", self.accuracy)

    test_step = validation_step


@pytest.mark.quick
def test_all_entry_points_in_any_order_and_from_further_trainers(device):
    def story(first, second, third, data):
        model = Measured()
        scores = [first.test(model, data, verbose=False)]
        first.fit(model, data, data)
        scores.append(first.validate(model, data, verbose=False))
        second.fit(model, data, data)
        model.head = nn.Linear(7, 11)
        nn.init.constant_(model.head.weight, 0.1), nn.init.zeros_(model.head.bias)
        third.fit(model, data, data)
        scores.append(second.test(model, data, verbose=False))
        return scores, weights(model), [logits[:1].cpu() for logits in first.predict(model, data)]

    def body():
        shown = {
            "callbacks": [ModelSummary(-1), TQDMProgressBar()],
            "enable_progress_bar": True,
            "enable_checkpointing": False,
        }
        trainers = hsdp(device, 2, num_sanity_val_steps=1, **shown), hsdp(device, 2), hsdp(device, 4)
        return story(*trainers, loader(batches()))

    job = launch(body)
    assert not any(job.codes), job
    for text in ("781 ", "[2, 11]", "Epoch 0: 100%"):
        assert text in job.logs[0]
    assert_close(job.results[0], story(single(device), single(device), single(device), loader(batches(4, 0, 1))))


class Late(Net):
    def __init__(self, shard=lambda block, module: block):
        super().__init__(seed=0)
        self.blocks, self.shard = None, shard

    def configure_model(self):
        if self.blocks is None:
            torch.manual_seed(1)
            with torch.device("cpu"):  # One plain process would draw on its GPU.
                first, second = Block(), Block()
            self.blocks = nn.ModuleList([self.shard(first, self), second])


@pytest.mark.quick
def test_models_built_or_sharded_in_configure_model(device):
    def by_hand(mesh_of):
        return Late(lambda block, module: fully_shard(block, mesh=mesh_of(module.trainer.strategy.device_mesh)))

    def body():
        models = [
            (2, Late()),
            (2, Late(lambda block, _: wrap(block))),
            (2, by_hand(lambda m: m)),
            (4, by_hand(lambda m: m)),
        ]
        results = [fit(hsdp(device, size, STAY_SHARDED, gradient_clip_val=0.3), model) for size, model in models]
        assert [state_of(model.blocks[1]) is not None for _, model in models] == [True, False, False, False]
        with pytest.raises(ValueError, match=r"`blocks.0.norm.weight` was sharded by hand.*strategy.device_mesh\)"):
            fit(hsdp(device), by_hand(lambda mesh: mesh["shard"]))
        return results

    assert_close(run(body)[0], [alone(device, Late(), gradient_clip_val=0.3)] * 4)


def test_unsharded_gives_whole_weights_and_keeps_edits(device):
    def body():
        trainer, model = hsdp(device, 2, STAY_SHARDED, precision="bf16-mixed"), Net(tied=True)
        trained = fit(trainer, model)
        tokens = torch.arange(5, device=trainer.strategy.root_device)
        with trainer.strategy.unsharded(), torch.no_grad():
            assert_equal({name: value.cpu() for name, value in model.state_dict().items()}, trained)
            logits = [model(tokens).cpu() for _ in range(1 + rank())][-1]
            model.blocks[0].up.weight.mul_(2)
        assert_equal(weights(model), {**trained, "blocks.0.up.weight": 2 * trained["blocks.0.up.weight"]})
        with trainer.strategy.unsharded(), pytest.raises(RuntimeError, match="Gradients cannot reach"):
            model(tokens).sum().backward()
        assert not fit(hsdp(device, precision="bf16-mixed"), model)["head.bias"].equal(trained["head.bias"])
        return trained, logits

    trained, logits = run(body, 2)[0]
    plain = Net(tied=True)
    plain.load_state_dict(trained)
    assert_close(logits, plain(torch.arange(5)))


def test_modules_can_be_called_from_hooks_even_on_one_rank(device):
    class Sample(L.Callback):
        def on_fit_start(self, trainer, module):
            self.seen = []

        def on_train_start(self, trainer, module):
            self.seen.append(module.blocks[1](torch.ones(1, 7, device=module.device)).cpu())  # A unit before the root.

        def on_train_batch_end(self, trainer, module, *_):
            if trainer.is_global_zero:
                with torch.no_grad():
                    self.seen.append(module(torch.arange(3, device=module.device)).cpu())

    def body():
        results = []
        for options in ({}, {"sharding_strategy": "HYBRID_SHARD_ZERO2", "forward_prefetch": True}):
            results.append(
                (
                    fit(hsdp(device, 2, options, callbacks=[sample := Sample()], enable_checkpointing=False), Net()),
                    sample.seen,
                )
            )
        return results

    expected = alone(device, Net(), callbacks=[sample := Sample()])
    assert_close(run(body)[0], [(expected, sample.seen)] * 2)


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze([module.embed, module.blocks])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group([module.embed, module.blocks[1]], optimizer, initial_denom_lr=2)
        if epoch > 1:  # On resuming, Lightning restores the groups but leaves their parameters frozen.
            self.make_trainable([module.embed, module.blocks[1]])


class HeadFirst(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), 0.1, 0.9)


def test_base_finetuning_thaws_and_resumes(device, kind):
    def body():
        def train(path):
            callbacks = [Thaw(), ModelCheckpoint("run", "{epoch}", save_top_k=-1)]
            return fit(
                hsdp(device, 2, {"state_dict_type": kind}, max_epochs=3, callbacks=callbacks),
                HeadFirst(),
                2,
                ckpt_path=path,
            )

        return train(None), train("run/epoch=1.ckpt")

    unbroken, resumed = run(body, 2)[0]
    assert_equal(resumed, unbroken)
    assert_close(unbroken, alone(device, HeadFirst(), 2, max_epochs=3, callbacks=[Thaw()]))


def test_compiled_models_train_and_save_plain_names(device):
    def body():
        whole, by_block = Net(), Net()
        trainer = hsdp(device)
        trainer.fit(torch.compile(whole, backend="aot_eager"), loader(batches()))
        by_block.blocks = nn.ModuleList(torch.compile(block, backend="aot_eager") for block in by_block.blocks)
        fit(hsdp(device, 2, {"auto_wrap_policy": Block}, callbacks=[ModelCheckpoint(".", "compiled")]), by_block)
        hsdp(device).validate(by_block, loader(batches(1)), ckpt_path="compiled.ckpt", verbose=False)
        return weights(whole)

    expected = alone(device, Net())
    assert_close(run(body, 2)[0], expected)
    assert_close(dict(torch.load("compiled.ckpt")["state_dict"]), expected)


@pytest.mark.slow
def test_blocks_that_inductor_compiles_train_with_two_meetings_a_step():
    def body():
        for block in (model := Net()).blocks:
            block.compile()
        messages, _ = with_trainer("cpu", lambda: model)
        return weights(model), messages[4]

    assert_close(run_fresh(body, deadline=600)[0], (alone("cpu", Net(), 6), 2))


def test_a_compiled_step_may_read_the_units_weights(device):
    def step(self, batch, index):
        return self.loss(batch) + 0.01 * sum(param.square().sum() for param in self.parameters())

    def body():
        model = patched(training_step=step)
        hsdp(device).fit(torch.compile(model, backend="aot_eager"), loader(batches()))
        return weights(model)

    assert_close(run(body, 2)[0], alone(device, patched(training_step=step)))


def test_a_compiled_loss_may_take_the_roots_weights(device):
    def step(self, batch, index):
        return loss(self.features(batch[0]), self.head.weight, self.head.bias, batch[1])

    def eager(hidden, weight, bias, targets):
        return nn.functional.cross_entropy(hidden @ weight.t() + bias, targets)

    def body():
        nonlocal loss
        loss = torch.compile(eager, backend="aot_eager", fullgraph=True)
        return fit(hsdp(device), patched(training_step=step), 6)

    loss = eager
    assert_close(run(body, 2)[0], alone(device, Net(), 6))


def test_a_model_trains_on_after_an_exception_in_forward(device):
    def body():
        model = Net()
        handle = model.blocks[1].up.register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fit(hsdp(device), model)
        handle.remove()
        return fit(hsdp(device), model)

    assert_close(run(body, 2)[0], alone(device, Net()))


def patched(**methods):
    return type("Patched", (Net,), methods)()


def test_what_cannot_work_on_shards_says_why():
    cases = [
        (lambda: Net(width=7 + rank()), {}, "rank 1's differs from rank 0's in: blocks.0.down.bias"),
        (
            lambda: patched(configure_model=lambda self: setattr(self, "lazy", nn.LazyLinear(3))),
            {},
            "are lazy: lazy.weight",
        ),
        (
            Net,
            {"auto_wrap_policy": "Blokc"},
            "'Blokc' matches none. The model has these classes: Block, Dropout, Embedding",
        ),
        (Net, {"activation_checkpointing_policy": 10**6}, "`activation_checkpointing_policy` must match"),
    ]

    def body():
        for make, options, message in cases:
            with pytest.raises(Exception, match=message):
                fit(hsdp("cpu", 2, options), make(), 1)

    run(body, 2)


def test_the_profiler_still_sees_fsdp2s_labels():
    def body():
        with torch.profiler.profile() as profiler:
            fit(hsdp("cpu"), Net(), 1)
        return {event.name for event in profiler.events()}

    assert {"FSDP::all_gather (blocks.0)", "FSDP::post_backward_reduce (blocks.0)"} <= run(body, 2)[0]


def test_fsdp2s_own_unshard_works_on_a_unit_that_the_user_has_sharded(device):
    class Peeking(Net):
        def configure_model(self):
            fully_shard(self.blocks[0], mesh=self.trainer.strategy.device_mesh)

        def on_train_batch_end(self, *_):
            self.blocks[0].unshard()
            self.seen = self.blocks[0].up.weight.detach().cpu().clone()
            self.blocks[0].reshard()

    def body():
        trainer, model = hsdp(device, callbacks=[Monitor()], enable_checkpointing=False), Peeking()
        assert_equal(fit(trainer, model, 2)["blocks.0.up.weight"], model.seen)

    run(body, 2)

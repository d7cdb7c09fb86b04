"""Training gives the weights that one plain process, or DDP, gives."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.habits.scripts import AveragingByHand
from tests.ranks import run
from tests.support import (
    Block,
    Net,
    alone,
    assert_close,
    batches,
    ddp,
    fit,
    hsdp,
    loader,
    moments,
    rank,
    single,
    weights,
    world,
)

# The model's, the strategy's and the Trainer's arguments.
CASES = {
    "plain": ({}, {}, {}),
    "clip by norm": ({}, {}, {"gradient_clip_val": 0.3}),
    "clip by value": ({}, {}, {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}),
    "accumulation with a short last window": ({}, {}, {"accumulate_grad_batches": 3}),
    "unsharded accumulation": ({}, {"accumulate_unsharded": True}, {"accumulate_grad_batches": 3}),
    "tied": ({"tied": True}, {"auto_wrap_policy": [nn.Embedding, nn.Linear]}, {}),
    "scalar, foreach": ({"scalar": True, "foreach": True}, {}, {}),
    "scalar, fused": ({"scalar": True, "fused": True}, {}, {}),
    "unused": ({"unused": True}, {}, {}),
    "activation checkpointing": ({}, {"activation_checkpointing_policy": "auto"}, {}),
    "ignored modules": ({"foreach": True}, {"ignored_modules": r"blocks\.1|head"}, {"gradient_clip_val": 0.3}),
    "offload": ({}, {"cpu_offload": True}, {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2}),
    "one unit": ({}, {"auto_wrap_policy": None}, {}),
    "prefetch": ({}, {"forward_prefetch": True, "backward_prefetch": None}, {}),
    "float64": ({}, {}, {"precision": "64-true", "accumulate_grad_batches": 2}),
    **{
        f"together, {name}": (
            {"tied": True, "scalar": True, "unused": True},
            {"activation_checkpointing_policy": Block, **options},
            {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2},
        )
        for name, options in {
            "default": {},
            "zero2": {"sharding_strategy": "HYBRID_SHARD_ZERO2", "accumulate_unsharded": True},
            "fp32 sync": {"replica_sync": "fp32"},
        }.items()
    },
}


@pytest.mark.quick
@pytest.mark.parametrize(("world", "shard_size"), [(4, 4), (4, 2), (4, 1), (1, 1)])
def test_weights_match_one_process_though_ranks_are_seeded_differently(device, world, shard_size):
    # 2x2 runs everything. The other meshes run what depends on the mesh.
    always = ("plain", "clip by norm", "accumulation", "tied", "scalar, foreach", "activation", "together")
    cases = {name: case for name, case in CASES.items() if shard_size == 2 or world == 1 or name.startswith(always)}

    def body():
        return {
            name: fit(hsdp(device, shard_size, options, **arguments), Net(seed=rank(), **model), 5)
            for name, (model, options, arguments) in cases.items()
        }

    expected = {name: alone(device, Net(**model), 5, **arguments) for name, (model, _, arguments) in cases.items()}
    for result in run(body, world):
        assert_close(result, expected)


class Routed(Net):
    """Which parameters of a unit are used depends on the micro-batch and on the rank."""

    def __init__(self, by_rank):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(7, 11) for _ in range(5))
        self.by_rank = by_rank

    def training_step(self, batch, index):
        x = self.embed(batch[0])
        for number, block in enumerate(self.blocks):
            x = x if number == 1 and index % 2 else block(x)  # The last micro-batch of a window skips a unit.
        return F.cross_entropy(self.heads[(index + self.by_rank * rank()) % 4](x), batch[1])


class Siamese(Net):
    def training_step(self, batch, index):
        return self.loss(batch) + F.mse_loss(self.features(batch[0]), self.features(batch[1]))


class Thawing(Net):
    def __init__(self):
        super().__init__()
        self.blocks[0].requires_grad_(False)
        self.embed.requires_grad_(False)

    def on_train_batch_start(self, batch, index):
        self.requires_grad_(True) if index == 2 else None


class Gaussian(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.mean = nn.Linear(7, 7), nn.Linear(7, 7)

    def forward(self, x):
        return torch.distributions.Normal(self.mean(self.hidden(x)), 1.0)


class OddOutputs(Net):
    """One unit returns a distribution, and another a view that is then edited in place."""

    def __init__(self):
        super().__init__()
        self.project, self.gaussian = nn.Linear(7, 7), Gaussian()

    def training_step(self, batch, index):
        x = self.project(self.features(batch[0])[None]).relu_()
        return -self.gaussian(x).log_prob(torch.ones_like(x)).mean()


class SharedBetweenBlocks(Net):
    def __init__(self):
        super().__init__()
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.blocks[1].norm = self.blocks[0].norm


class Normed(Net):
    def __init__(self):
        super().__init__()
        self.blocks[1].norm = nn.BatchNorm1d(7)
        self.blocks[2].up = nn.utils.parametrizations.spectral_norm(self.blocks[2].up)


class TwoDtypes(Net):
    def __init__(self):
        super().__init__()
        self.head.double()

    def forward(self, x):
        return self.head(self.features(x).double())


ACCUMULATE = {"accumulate_grad_batches": 2}
LIKE_DDP = {
    "micro-batches use different parameters": (lambda: Routed(False), {}, ACCUMULATE),
    "ranks use different parameters": (lambda: Routed(True), {}, {}),
    "both": (lambda: Routed(True), {"find_unused_parameters": True}, ACCUMULATE),
    "both, unsharded": (lambda: Routed(True), {"accumulate_unsharded": True}, ACCUMULATE),
    "both, own exchange": (lambda: Routed(True), {"replica_sync": "fp32"}, ACCUMULATE),
    "units run twice": (Siamese, {}, ACCUMULATE),
    "units run twice, own exchange": (Siamese, {"replica_sync": "fp32"}, {}),
    "odd outputs": (OddOutputs, {"auto_wrap_policy": ["Gaussian", "Linear"]}, {}),
    "hidden outputs": (OddOutputs, {"auto_wrap_policy": ["Gaussian"]}, {}),
    "shared between blocks": (SharedBetweenBlocks, {}, {}),
    "buffers that train": (Normed, {}, {}),
    "two dtypes": (TwoDtypes, {}, {}),
}


@pytest.mark.quick
def test_awkward_models_match_ddp(device):
    def body():
        for name, (model, options, arguments) in LIKE_DDP.items():
            ours, theirs = model(), model()
            fit(hsdp(device, 2, options, **arguments), ours, 4)
            fit(ddp(device, **arguments), theirs, 4)
            assert_close({name: weights(ours)}, {name: weights(theirs)})

    run(body)


def test_thawed_parameters_train(device):
    def body():
        reference = ddp(device, precision="bf16-mixed")
        reference.strategy.__class__ = AveragingByHand  # DDP's reducer would not know of the thawed ones.
        trainers = hsdp(device), hsdp(device, precision="bf16-mixed"), reference
        return [fit(trainer, Thawing()) for trainer in trainers]

    exact, mixed, averaged = run(body)[0]
    assert_close(exact, alone(device, Thawing()))
    assert_close(mixed, averaged)
    assert (mixed["blocks.0.up.weight"] - Thawing().blocks[0].up.weight).abs().max() > 5e-3


def test_an_abandoned_window_does_not_reach_the_next_step(device):
    class Abandon(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            module.trainer.optimizers[0].zero_grad() if index == 1 else None

    def body():
        arguments = {"accumulate_grad_batches": 2, "callbacks": [Abandon()], "enable_checkpointing": False}
        return [fit(hsdp(device, 2, {"accumulate_unsharded": flag}, **arguments), Net()) for flag in (False, True)]

    expected = alone(device, Net(), accumulate_grad_batches=2, callbacks=[Abandon()])
    assert_close(run(body)[0], [expected, expected])


def test_channels_last_and_recurrent_layers_train(device):
    class Mixed(Net):
        def __init__(self):
            super().__init__()
            self.conv, self.rnn = nn.Conv2d(7, 7, 2, padding=1).to(memory_format=torch.channels_last), nn.LSTM(7, 7)

        def features(self, x):
            x = self.conv(super().features(x)[..., None, None]).mean((2, 3))
            return self.rnn(x[None])[0][0]

    assert_close(run(lambda: fit(hsdp(device), Mixed()))[0], alone(device, Mixed()))


class Adversarial(Net):
    """Manual optimization, in each of the ways that people write it."""

    def __init__(self, style):
        super().__init__(scalar=True)
        self.critic = nn.Sequential(nn.Linear(11, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 1))
        self.judge = nn.Linear(11, 1)
        self.automatic_optimization, self.style = False, style

    def configure_optimizers(self):
        critics = [*self.critic.parameters(), *self.judge.parameters()]
        others = [param for param in self.parameters() if all(param is not other for other in critics)]
        return [torch.optim.SGD(params, 0.1, 0.9, weight_decay=0.01) for params in (others, critics)]

    def training_step(self, batch, index):
        def score(logits):
            return (self.critic(logits) + self.judge(logits)).square().mean()

        losses = (lambda: self.loss(batch) - 0.1 * score(self(batch[0])), lambda: score(self(batch[0]).detach()))
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            getattr(self, self.style)(optimizer, loss, index)
        with torch.no_grad():
            self.judge.weight.clamp_(-0.2, 0.2)

    def toggled(self, optimizer, loss, index):
        self.toggle_optimizer(optimizer)
        self.manual_backward(loss())
        self.clip_gradients(optimizer, 0.3, "norm")
        optimizer.step()
        optimizer.zero_grad()
        self.untoggle_optimizer(optimizer)

    def zeroed_late(self, optimizer, loss, index):
        value = loss()
        self.zero_grad()
        self.manual_backward(value)
        self.clip_gradients(optimizer, 0.05, "value")
        optimizer.step()

    def closure(self, optimizer, loss, index):
        optimizer.step(lambda: (optimizer.zero_grad(), self.manual_backward(loss())))

    def accumulated(self, optimizer, loss, index):
        with optimizer.toggle_model(sync_grad=index % 2 == 1):
            self.manual_backward(loss())
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()

    def two_backwards(self, optimizer, loss, index):
        optimizer.zero_grad()
        value = loss()
        self.manual_backward(value, retain_graph=True)
        self.manual_backward(value * 0.5)
        optimizer.step()

    def never_synced(self, optimizer, loss, index):
        optimizer.zero_grad()
        with optimizer.toggle_model(sync_grad=False):
            self.manual_backward(loss())
        optimizer.step()


@pytest.mark.quick
@pytest.mark.parametrize(
    "options",
    [{}, {"sharding_strategy": "HYBRID_SHARD_ZERO2", "replica_sync": "fp32"}, {"accumulate_unsharded": True}],
    ids=str,
)
def test_manual_optimization_matches_one_process(device, options):
    styles = ("toggled", "zeroed_late", "closure", "accumulated", "two_backwards", "never_synced")
    result = run(lambda: {style: fit(hsdp(device, 2, options), Adversarial(style)) for style in styles})[0]
    assert_close(result, {style: alone(device, Adversarial(style)) for style in styles})


def test_batchnorm_evaluates_with_rank_zeros_statistics_like_ddp(device):
    def body():
        scores = []
        for trainer in (hsdp(device), ddp(device)):
            trainer.fit(Normed(), loader(batches()), loader(batches()))
            scores.append(trainer.callback_metrics["loss"])
        assert_close(*scores)

    run(body)


class Wrapped:
    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize("style", ["keyword", "object"])
def test_recomputation_draws_the_same_dropout_masks_however_a_block_is_called(device, style):
    class Named(Block):
        def forward(self, hidden, debug=1.0):  # Torch's `checkpoint` has an argument of that name.
            return super().forward(hidden.x if isinstance(hidden, Wrapped) else hidden) * debug

    class Calling(Net):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Named(dropout=0.5) for _ in range(3))

        def features(self, x):
            x = self.embed(x)
            for block in self.blocks:
                x = block(hidden=x, debug=0.5) if style == "keyword" else block(Wrapped(x))
            return x

    def body():
        policies = ({}, {"activation_checkpointing_policy": "auto"})
        assert_close(*(fit(hsdp(device, 2, policy), Calling(), 6) for policy in policies))

    run(body, 2)


class Penalized(Net):
    """The loss reads the head's weight."""

    def training_step(self, batch, index):
        return self.loss(batch) + 0.1 * self.head.weight.square().sum()


class TiedByHand(Net):
    """On some ranks the head's weight is also used before the first block, and so its gradient is ready last."""

    def features(self, x):
        x = self.embed(x) + (F.embedding(x, self.head.weight) if rank() % 2 else 0)
        return self.blocks[1](self.blocks[0](x))


class Reentrant(Net):
    """One rank's head gets a second gradient, from a backward of its own, long after the first."""

    def features(self, x):
        x = self.embed(x)
        if rank() == 1:
            x = checkpoint(lambda x: x + self.head(x)[:, :7], x, use_reentrant=True)
        return self.blocks[1](self.blocks[0](x))


@pytest.mark.quick
@pytest.mark.parametrize("options", [{}, {"accumulate_unsharded": True}, {"replica_sync": "fp32"}], ids=str)
def test_a_head_that_is_reduced_early_gets_its_whole_gradient(device, options):
    def by_hand(model):
        trainer, optimizer = hsdp(device), model.configure_optimizers()
        model.to(trainer.strategy.root_device)
        for index, batch in enumerate(batches(6)):
            (model.training_step([tensor.to(model.device) for tensor in batch], index) / 2).backward()
            if index % 2:
                for grad in (param.grad for param in model.parameters() if param.grad is not None):
                    torch.distributed.all_reduce(grad.div_(4))
                optimizer.step()
                optimizer.zero_grad()
        return weights(model)

    def body():
        for model in (Penalized, TiedByHand, Reentrant):
            ours = fit(hsdp(device, 2, options, accumulate_grad_batches=2), model(), 6)
            assert_close({model.__name__: ours}, {model.__name__: by_hand(model())})

    run(body)


def test_edits_of_gradients_inside_a_window_count(device):
    class Meddling(Net):
        def on_after_backward(self):
            index = self.trainer.fit_loop.epoch_loop.batch_idx
            if index % 4 < 3:
                self.blocks[0].up.weight.grad.mul_(0.5)
            if index % 4 == 1:
                self.blocks[1].up.weight.grad = self.blocks[1].up.weight.grad * 2
                self.blocks[2].up.bias.grad = None

    def body():
        return [
            fit(hsdp(device, 2, {"cpu_offload": o}, accumulate_grad_batches=4), Meddling(), 8) for o in (False, True)
        ]

    assert_close(run(body)[0], [alone(device, Meddling(), 8, accumulate_grad_batches=4)] * 2)


OPTIMIZERS = ["Adam", "AdamW", "Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]


@pytest.mark.slow
def test_torchs_elementwise_optimizers_match_one_process_and_keep_sharded_state(device):
    class Any(Net):
        def configure_optimizers(self):
            return getattr(torch.optim, self.optimizer_name)(self.parameters(), 0.01, **self.settings)

    cases = [(name, foreach) for name in OPTIMIZERS for foreach in (False, True)]

    def body():
        found = {}
        for name, foreach in cases:
            trainer, model = hsdp(device, precision="64-true"), Any(optimizer=name, foreach=foreach, scalar=True)
            found[name, foreach] = fit(trainer, model, 3), moments(trainer)
        return found

    expected = {}
    for name, foreach in cases:
        trainer, model = single(device, precision="64-true"), Any(optimizer=name, foreach=foreach, scalar=True)
        trainer.fit(model, loader(batches(3, 0, 1)))
        expected[name, foreach] = weights(model), moments(trainer)
    assert_close(run(body, 2)[0], expected, atol=1e-9)


@pytest.mark.parametrize(
    "dtypes", [{"precision": "bf16-mixed"}, {"mixed_precision": {"reduce_dtype": "bf16"}}], ids=str
)
def test_a_mixed_precision_window_may_use_a_parameter_in_its_last_micro_batch_only(device, dtypes):
    class Late(Net):
        def training_step(self, batch, index):
            return self.loss(batch) + (self.spare(self.embed(batch[0])).float().square().mean() if index % 2 else 0)

    def body():
        arguments = {"precision": dtypes.get("precision", "32-true"), "accumulate_grad_batches": 2}
        shared = {"auto_wrap_policy": None, "mixed_precision": dtypes.get("mixed_precision")}
        options = ({**shared, "accumulate_unsharded": flag} for flag in (False, True))
        assert_close(*(fit(hsdp(device, 2, option, **arguments), Late(unused=True)) for option in options), atol=2**-8)

    run(body, 2)


def test_an_rnn_that_flattens_its_weights_still_gets_every_update(device):
    class Flattening(nn.GRU):
        def flatten_parameters(self):
            """On any device, what it does for cuDNN: point the weights at one new buffer."""
            if all(type(weight) is nn.Parameter for weight in self._flat_weights):
                with torch.no_grad():
                    flat = torch.cat([weight.flatten() for weight in self._flat_weights])
                    pieces = flat.split([weight.numel() for weight in self._flat_weights])
                    for weight, piece in zip(self._flat_weights, pieces, strict=True):
                        weight.data = piece.view_as(weight)

    class Recurrent(Net):
        def __init__(self):
            super().__init__()
            self.rnn = Flattening(7, 7)

        def features(self, x):
            self.rnn.flatten_parameters()
            return self.rnn(super().features(x)[None])[0][0]

    def body():
        policies = ({"auto_wrap_policy": policy} for policy in ("auto", ["Block", "GRU"]))
        return [fit(hsdp(device, 2, policy, accumulate_grad_batches=2), Recurrent(), 10) for policy in policies]

    assert_close(run(body, 2)[0], [alone(device, Recurrent(), 10, accumulate_grad_batches=2)] * 2)


class Multimodal(Net):
    """A frozen backbone, through which only the ranks that use the projector run backward."""

    def __init__(self):
        super().__init__()
        self.requires_grad_(False).head.requires_grad_(True)
        self.projector = nn.Linear(7, 7)

    def features(self, x):
        x = self.embed(x)
        x = x + self.projector(x) if rank() == 0 else x
        return self.blocks[1](self.blocks[0](x))


def test_backward_may_pass_through_frozen_units_on_some_ranks_only(device):
    run(lambda: assert_close(fit(hsdp(device, 1), Multimodal(), 5), fit(ddp(device), Multimodal(), 5)), 2, deadline=100)


def test_a_unit_that_runs_twice_under_reentrant_checkpointing_gets_both_gradients(device):
    class Looped(Net):
        def features(self, x):
            x = self.embed(x)
            for index in (0, 1, 0, 2, 2):
                x = checkpoint(self.blocks[index], x, use_reentrant=True)
            return x

    assert_close(run(lambda: fit(hsdp(device), Looped()), 2)[0], alone(device, Looped()))


@pytest.mark.slow
def test_a_compiled_optimizer_step_sees_each_steps_gradients():
    class Compiling(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.head.parameters(), 0.01, eps=1e-3)
            optimizer.step = torch.compile(optimizer.step, backend="aot_eager") if world() > 1 else optimizer.step
            return optimizer

    assert_close(run(lambda: fit(hsdp("cpu"), Compiling()), 2)[0], alone("cpu", Compiling()))

import lightning as L
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from lightning_hsdp import HSDPPrecision
from lightning_hsdp._torch.dtensor import local
from tests.ranks import run
from tests.support import (
    STAY_SHARDED,
    Net,
    alone,
    assert_close,
    assert_equal,
    batches,
    ddp,
    fit,
    hsdp,
    loader,
    rank,
    traffic_of_steps,
    weights,
)

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


class Regression(Net):
    """Takes floats straight into a norm, and has a BatchNorm."""

    def __init__(self):
        super().__init__()
        self.embed, self.blocks[1].norm = nn.LayerNorm(7), nn.BatchNorm1d(7)
        self.blocks[0].up.register_forward_hook(
            lambda up, _, out: self.seen.update(weight=up.weight.dtype, output=out.dtype)
        )
        self.seen = {}

    def loss(self, batch):
        self.seen["target"] = batch[1].dtype
        return (self(batch[0]) - batch[1]).square().mean()


def floats():
    generator = torch.Generator().manual_seed(rank())
    return loader(
        [(torch.randn(16, 7, generator=generator), torch.randn(16, 11, generator=generator)) for _ in range(3)]
    )


@pytest.mark.quick
@pytest.mark.essential
def test_each_precision_uses_its_dtypes_and_tracks_ddp(device):
    # Stored, computed, target and reduced dtypes, and a tolerance. For weights in half, that is one rounding near 1.
    cases = {
        "32-true": (FP32, FP32, FP32, FP32, 1e-5),
        "64-true": (FP64, FP64, FP64, FP64, 1e-12),
        "bf16-mixed": (FP32, BF16, FP32, FP32, 1e-5),
        "16-mixed": (FP32, FP16, FP32, FP32, 1e-5),
        "bf16-true": (BF16, BF16, BF16, BF16, 2**-7),
        "16-true": (FP16, FP16, FP16, FP16, 2**-10),
    }

    def body():
        for precision, (stored, computed, target, reduced, tolerance) in cases.items():
            trainer, ours, theirs = hsdp(device, precision=precision), Regression(), Regression()
            with traffic_of_steps(trainer) as traffic:
                trainer.fit(ours, floats())
            assert {param.dtype for param in ours.parameters()} == {stored}
            assert ours.seen == {"weight": stored, "output": computed, "target": target}
            assert {
                dtype for kind, _, size, dtype in traffic.log if kind in ("allreduce", "reduce_scatter") and size > 8
            } == {reduced}
            ddp(device, precision=precision).fit(theirs, floats())
            assert ours.seen["target"] == theirs.seen["target"]
            pair = [{precision: dict(weights(model))} for model in (ours, theirs)]
            if rank() == 0:
                assert_close(*pair, atol=tolerance)

    run(body)


def test_mixed_precision_overrides_the_dtypes(device):
    def body():
        trainer, model = hsdp(device, 2, {"mixed_precision": MixedPrecisionPolicy(BF16, BF16)}), Regression()
        with traffic_of_steps(trainer) as traffic:
            trainer.fit(model, floats())
        return (
            model.seen,
            {dtype for kind, _, _, dtype in traffic.log if kind == "reduce_scatter"},
            model.head.weight.dtype,
        )

    assert run(body, 2)[0] == ({"weight": BF16, "output": BF16, "target": FP32}, {BF16}, FP32)


def test_a_frozen_bf16_base_stays_bf16(device):
    class Adapted(Net):
        def __init__(self):
            super().__init__()
            self.embed.requires_grad_(False).bfloat16()

        def features(self, x):
            return self.blocks[0](self.embed(x).float())

    assert_close(run(lambda: fit(hsdp(device), Adapted()), 2)[0], alone(device, Adapted()))


class Overflowing(Net):
    """In the second step, one element of one rank's gradient is infinite."""

    def training_step(self, batch, index):
        poison = self.head.bias[-1] * (float("inf") if index == 1 and rank() == 3 else 0.0)
        return self.loss(batch) + poison

    def on_train_batch_end(self, *_):
        self.history.append((weights(self), self.trainer.precision_plugin.scaler.get_scale()))


@pytest.mark.parametrize("replica_sync", [None, "int8", {"every": 3}], ids=str)
def test_an_overflow_on_one_rank_skips_one_step_on_all(device, replica_sync):
    def body():
        model = Overflowing(scalar=True, optimizer="adamw", fused=True)
        model.history = []
        plugin = HSDPPrecision("16-mixed", torch.amp.GradScaler(device, init_scale=256.0))
        fit(hsdp(device, 2, {"replica_sync": replica_sync}, plugins=[plugin], gradient_clip_val=1.0), model)
        return model.history

    for history in run(body):
        (first, skipped, third, fourth), scales = zip(*history, strict=True)
        assert scales == (256, 128, 128, 128)
        assert_equal(skipped, first)
        assert not fourth["head.bias"].equal(third["head.bias"]) and all(t.isfinite().all() for t in fourth.values())


def test_grad_norm_is_the_global_norm_before_clipping(device):
    class Norms(L.Callback):
        def __init__(self):
            self.seen = []

        def on_before_optimizer_step(self, trainer, module, optimizer):
            norm = getattr(trainer.strategy, "grad_norm", None)
            self.seen.append(
                norm if norm is not None else torch.nn.utils.get_total_norm([p.grad for p in module.parameters()])
            )

    class Manual(Net):
        def training_step(self, batch, index):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.clip_gradients(self.optimizers(), 0.1)
            self.optimizers().step()

    def body():
        found, manual = [], Manual(scalar=True)
        manual.automatic_optimization = False
        scaled = [HSDPPrecision("16-mixed", torch.amp.GradScaler(device, init_scale=64.0))]
        for model, arguments in ((Net(scalar=True), {"gradient_clip_val": 0.1}), (manual, {"plugins": scaled})):
            fit(hsdp(device, callbacks=[norms := Norms()], enable_checkpointing=False, **arguments), model)
            assert all(type(norm) is torch.Tensor for norm in norms.seen)
            found.append(torch.stack(norms.seen).cpu())
        return found

    alone(device, Net(scalar=True), callbacks=[expected := Norms()], gradient_clip_val=0.1)
    results = run(body)
    assert_equal(results, [results[0]] * 4)
    assert_close(results[0][0], torch.stack(expected.seen).cpu())
    assert_close(results[0][1], torch.stack(expected.seen).cpu(), atol=5e-3)


@pytest.mark.parametrize("hook", ["on_before_optimizer_step", "configure_gradient_clipping", "clip_gradients"])
def test_clipping_sees_what_a_hook_did_to_the_gradients(hook):
    def triple(self, *args, **kwargs):
        self.head.weight.grad.data.mul_(3)
        getattr(Net, hook)(self, *args, **kwargs)

    Tripling = type("Tripling", (Net,), {hook: triple})
    found = run(lambda: fit(hsdp("cpu", gradient_clip_val=0.3), Tripling()), 2)[0]
    assert_close(found, alone("cpu", Tripling(), gradient_clip_val=0.3))


def test_validating_first_does_not_freeze_the_root(device):
    def body():
        trainer, model = hsdp(device, 2, STAY_SHARDED, precision="bf16-mixed"), Net()
        trainer.validate(model, loader(batches()), verbose=False)
        assert all(local(param) is not param for param in model.parameters())
        assert_equal(fit(trainer, model), fit(hsdp(device, precision="bf16-mixed"), Net()))

    run(body, 2)

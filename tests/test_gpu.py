"""What only a real GPU can show: cuDNN, CUDA's kernels and allocators, NCCL, and streams that really run apart."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from benchmarks import fake_mesh
from benchmarks.host import Llama
from benchmarks.host import batches as token_batches
from lightning_hsdp import HSDPStrategy, read_checkpoint
from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.callbacks import Monitor
from lightning_hsdp.checkpoint.staging import _allocate
from tests.ranks import command, run, run_fresh
from tests.support import QUIET, Net, alone, assert_close, assert_equal, batches, fit, hsdp, loader, weights


class Recurrent(Net):
    def __init__(self, kind):
        super().__init__()
        self.rnn = getattr(nn, kind)(7, 7, 2)

    def features(self, x):
        self.rnn.flatten_parameters()  # As much published code does.
        return self.rnn(super().features(x)[None])[0][0]


@pytest.mark.parametrize("policy", ["auto", ["Block", "RNNBase"]], ids=["in the root", "as a unit"])
def test_cudnn_rnns_match_one_process(gpu, policy):
    cases = [(kind, micro_batches) for kind in ("LSTM", "GRU") for micro_batches in (1, 2)]

    def body():
        options = {"auto_wrap_policy": policy}
        return [fit(hsdp(gpu, 2, options, accumulate_grad_batches=n), Recurrent(kind), 10) for kind, n in cases]

    assert_close(run(body, 2)[0], [alone(gpu, Recurrent(kind), 10, accumulate_grad_batches=n) for kind, n in cases])


def test_fused_kernels_take_uneven_and_empty_shards(gpu):
    class Fused(Net):
        def __init__(self, name):
            super().__init__(scalar=True, optimizer=name)
            self.gain = nn.Parameter(torch.ones(1))  # Rank 1's shard is empty.

        def forward(self, x):
            return super().forward(x) * self.gain

        def configure_optimizers(self):
            settings = {"momentum": 0.9} if self.optimizer_name == "SGD" else {"eps": 1e-3}
            return getattr(torch.optim, self.optimizer_name)(self.parameters(), 0.01, fused=True, **settings)

    names, clipping = ("SGD", "Adam", "AdamW"), {"gradient_clip_val": 0.3}
    found = run(lambda: [fit(hsdp(gpu, **clipping), Fused(name), 6) for name in names], 2)[0]
    assert_close(found, [alone(gpu, Fused(name), 6, **clipping) for name in names])


@pytest.mark.parametrize("offload", [False, True])
def test_one_rank_on_nccl_trains_saves_and_resumes(gpu, kind, offload):
    """With the arguments that a user gives, and none of the tests' own."""

    def body():
        def train(epochs, path=None):
            strategy = HSDPStrategy(state_dict_type=kind, cpu_offload=offload, async_save=True)
            saving = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
            trainer = L.Trainer(
                accelerator=gpu,
                devices=1,
                strategy=strategy,
                max_epochs=epochs,
                callbacks=[saving],
                use_distributed_sampler=False,
                **QUIET,
            )
            return fit(trainer, Net(width=96), 6, ckpt_path=path)

        train(1)
        assert "cuda:nccl" in dist.get_backend_config()
        return train(2, "epoch=0.ckpt")

    assert_close(run(body, 1)[0], alone(gpu, Net(width=96), 6, max_epochs=2))


class Stalled(Llama):
    """Keeps the device far behind the host, so that work on a stream that lacks a wait really does run too early."""

    def __init__(self, stall):
        super().__init__(blocks=4)
        self.stall = stall
        for block in self.blocks:
            block.register_forward_pre_hook(lambda *_: self.pause())

    def pause(self):
        torch.cuda._sleep(20_000_000) if self.stall else torch.cuda.synchronize()

    def training_step(self, batch, index):
        self.pause()
        if self.global_step >= 4:
            torch._foreach_mul_([param.data for param in self.blocks[0].parameters()], 0.9)
        return self(batch)

    def on_before_backward(self, loss):
        self.pause()

    def on_train_batch_end(self, *_):
        self.pause()


def on_the_fake_mesh(model, options, callbacks=(), **arguments):
    device = torch.device("cuda", 0)
    strategy = HSDPStrategy(**fake_mesh.placement(device), **options)
    arguments = {"max_epochs": 1, "enable_checkpointing": False, "gradient_clip_val": 1.0, **QUIET, **arguments}
    trainer = L.Trainer(accelerator="cuda", strategy=strategy, num_nodes=4, callbacks=list(callbacks), **arguments)
    trainer.fit(model, iter(token_batches(device, 7 * trainer.accumulate_grad_batches)))
    return {name: local(param).detach().cpu() for name, param in model.named_parameters()}


ON_THE_MESH = [
    ({}, {}),
    ({}, {"accumulate_grad_batches": 3, "precision": "bf16-mixed"}),
    ({"activation_checkpointing_policy": "auto"}, {"accumulate_grad_batches": 2}),
    ({"replica_sync": "fp32"}, {"accumulate_grad_batches": 2}),
]


def test_a_4x8_mesh_gives_the_same_bits_however_far_the_host_runs_ahead(gpu):
    def body():
        with fake_mesh.joined():
            for options, arguments in [*ON_THE_MESH, ({"cpu_offload": True}, {"accumulate_grad_batches": 2})]:
                monitor = [Monitor(log_every=100, check_every=None)]
                runs = [on_the_fake_mesh(Stalled(stall), options, monitor, **arguments) for stall in (True, False)]
                assert all(weight.isfinite().all() for weight in runs[0].values())
                assert_equal(*({str((options, arguments)): found} for found in runs))

    run_fresh(body, 1)


def test_on_a_4x8_mesh_the_host_never_waits_in_a_steady_step(gpu):
    class Strict(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            torch.cuda.set_sync_debug_mode("error" if 4 <= trainer.global_step < 6 else "default")

    class Waiting(Llama):
        def on_after_backward(self):
            torch.ones((), device=self.device).item()

    def body():
        with fake_mesh.joined():
            for options, arguments in ON_THE_MESH:
                on_the_fake_mesh(Llama(blocks=4), options, [Strict()], **arguments)
            with pytest.raises(RuntimeError, match="called a synchronizing CUDA operation"):
                on_the_fake_mesh(Waiting(blocks=4), {"auto_wrap_policy": None}, [Strict()])

    run_fresh(body, 1)


def test_a_background_save_holds_its_step_while_the_device_lags_and_a_hook_edits(gpu):
    class Wide(Net):
        def on_train_batch_end(self, outputs, batch, index):
            if index == 4:
                self.saved = {name: local(tensor).clone() for name, tensor in self.state_dict().items()}
                torch.cuda._sleep(200_000_000)
                self.trainer.save_checkpoint("saved.ckpt")
                for param in self.parameters():
                    param.data.zero_()

    def body():
        fit(hsdp(gpu, 1, {"async_save": True}), model := Wide(width=2048), 6)
        return model.saved

    saved = run(body, 1)[0]
    assert_equal(dict(read_checkpoint("saved.ckpt")["state_dict"]), saved)


def test_pinned_buffers_take_little_more_than_their_tensors(gpu):
    def body():
        parts = {index: torch.empty(2**18 + 1024, device=gpu) for index in range(40)}  # Each just over a megabyte.
        before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
        buffers = _allocate(parts)
        assert all(buffer.is_pinned() for buffer in buffers.values())
        return (torch.cuda.host_memory_stats()["allocated_bytes.current"] - before) / sum(
            p.nbytes for p in parts.values()
        )

    assert 1 <= run(body, 1)[0] < 1.2  # One at a time, it would be 2.


def test_sync_batchnorm_survives_teardown(gpu):
    def body():
        trainer, model = hsdp(gpu, sync_batchnorm=True), Net()
        model.blocks[1].norm = nn.BatchNorm1d(7)
        fit(trainer, model)
        trainer.validate(model, loader(batches()), verbose=False)
        return weights(model)

    model = Net()
    model.blocks[1].norm = nn.BatchNorm1d(7)
    assert_close(run(body, 2)[0], alone(gpu, model))


FORKED = """
import sys
import lightning as L, torch
from lightning_hsdp import HSDPStrategy
from tests import devices
from tests.support import QUIET, Net, batches, loader

class Split(Net):
    def train_dataloader(self):
        return loader(batches(4, self.global_rank, 2))

    def training_step(self, batch, index):
        assert (self.global_rank, index) != (1, int(sys.argv[1])), "a bad batch"
        return self.loss(batch)

devices.prepare()
strategy = HSDPStrategy(2, start_method="fork", process_group_backend=devices.backend("cuda", 2))
trainer = L.Trainer(accelerator=devices.SharedGPUs(), devices=2, strategy=strategy, max_epochs=1, use_distributed_sampler=False, **QUIET)
trainer.fit(model := Split())
torch.save(model.state_dict(), "weights.pt")
"""


def test_forked_ranks_hand_back_their_weights_or_their_error(gpu):
    command("-c", FORKED, -1, deadline=120)
    assert_close(dict(torch.load("weights.pt")), alone(gpu, Net()))
    assert "a bad batch" in command("-c", FORKED, 2, check=(1,), deadline=120)

"""What is pickled, traced or exported from a sharded model is plain and whole, or an error names the cure."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_hsdp import read_checkpoint
from tests.ranks import run
from tests.support import (
    STAY_SHARDED,
    VOCAB,
    WIDTH,
    Block,
    Net,
    alone,
    assert_close,
    assert_equal,
    fit,
    hsdp,
    rank,
    weights,
)

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")


class Given(Net):
    def __init__(self, blocks):
        super().__init__()
        self.save_hyperparameters("blocks")
        self.blocks = blocks


class Acting(Net):
    def __init__(self, action):
        super().__init__(tied=True)
        self.action = [action]

    def on_train_end(self):
        self.action.pop()(self)


@pytest.mark.quick
def test_a_module_among_the_hyperparameters_is_saved_whole(device, kind):
    def body():
        options = {"state_dict_type": kind, "activation_checkpointing_policy": "auto", **STAY_SHARDED}
        trainer = hsdp(device, 2, options, callbacks=[ModelCheckpoint(".", "during")], precision="bf16-mixed")
        trained = fit(trainer, Given(Net().blocks))
        trainer.save_checkpoint("after.ckpt")
        return trained

    trained = run(body)[0]
    for path in ("during.ckpt", "after.ckpt"):
        blocks = read_checkpoint(path, weights_only=False)["hyper_parameters"]["blocks"]
        assert_equal(
            {f"blocks.{key}": value for key, value in weights(blocks).items()},
            {key: value for key, value in trained.items() if "blocks" in key},
        )
        assert {type(param) for param in blocks.parameters()} == {nn.Parameter}


def test_one_rank_pickles_a_model_that_loads_without_the_package(device):
    def save(model):
        if rank() == 0:
            torch.save(model, "model.pt")
            torch.save(model.blocks[0].up, "layer.pt")

    trained = run(lambda: fit(hsdp(device, precision="bf16-mixed"), Acting(save)), 2)[0]
    model, layer = (torch.load(path, "cpu", weights_only=False) for path in ("model.pt", "layer.pt"))
    assert_equal(weights(model), trained)
    assert_equal(layer.weight.detach(), trained["blocks.0.up.weight"])
    assert model.head.weight is model.embed.weight
    model(torch.arange(VOCAB)).sum().backward()
    with open("model.pt", "rb") as file:
        content = file.read()
    assert b"lightning_hsdp" not in content and b"fsdp" not in content


def test_a_shallow_copy_is_a_module_of_its_own():
    def look(model):
        shallow, x = copy.copy(model.blocks[0]), torch.ones(2, WIDTH)
        assert shallow.to("cpu") is shallow
        with torch.no_grad():
            assert_close(shallow(x), model.blocks[0](x))

    run(lambda: fit(hsdp("cpu"), Acting(look), 1), 2)


def test_shards_are_never_written_as_if_they_were_whole():
    def save_beside(model):
        with ThreadPoolExecutor() as pool:
            for value in (model, model.state_dict()):
                with pytest.raises(RuntimeError, match="Another thread pickles"):
                    pool.submit(torch.save, value, io.BytesIO()).result()

    def body():
        fit(hsdp("cpu", 2, STAY_SHARDED), model := Acting(save_beside), 1)
        for value in (model, model.state_dict(), model.head.weight * 2):
            with pytest.raises(RuntimeError, match="holds only a part.*unshard_after_run"):
                torch.save(value, io.BytesIO())

    run(body, 2)


@needs_torchscript
@pytest.mark.parametrize("how", ["script", "trace"])
def test_a_torchscript_submodule_trains(how):
    def build():
        model = Net()
        block = model.blocks[1]
        model.blocks[1] = torch.jit.script(block) if how == "script" else torch.jit.trace(block, torch.ones(2, WIDTH))
        model.blocks[2].up = torch.jit.script(model.blocks[2].up)
        return model

    def body():
        trainer = hsdp("cpu", callbacks=[ModelCheckpoint(".")])
        return fit(trainer, build())

    assert_close(run(body, 2)[0], alone("cpu", Net()))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["export", pytest.param("trace", marks=needs_torchscript)])
def test_one_rank_traces_or_exports_during_a_run(how):
    def trace(model):
        stack, x = nn.Sequential(*model.blocks), torch.ones(2, WIDTH)
        if rank() == 0:
            program = torch.jit.trace(stack, x) if how == "trace" else torch.export.export(stack, (x,)).module()
            outputs.append(program(x).detach())

    def body():
        fit(hsdp("cpu"), model := Acting(trace))
        for output in outputs:
            assert_close(output, nn.Sequential(*model.blocks)(torch.ones(2, WIDTH)).detach())
        return len(outputs)

    outputs = []
    assert run(body, 2) == [1, 0]


@pytest.mark.slow
def test_one_rank_exports_to_onnx_during_a_run():
    reference = pytest.importorskip("onnx.reference")

    def export(model):
        if rank() == 0:
            torch.onnx.export(model.blocks[0], (torch.ones(2, WIDTH),), "block.onnx", input_names=["x"])

    def body():
        fit(hsdp("cpu"), model := Acting(export))
        if rank() == 0:
            (found,) = reference.ReferenceEvaluator("block.onnx").run(None, {"x": torch.ones(2, WIDTH).numpy()})
            return torch.tensor(found), model.blocks[0](torch.ones(2, WIDTH)).detach()

    assert_close(*run(body, 2)[0])


@needs_torchscript
def test_scripting_names_unsharded_and_works_inside_it():
    def script(model):
        block, x = model.blocks[0], torch.ones(2, WIDTH)
        with pytest.raises(RuntimeError, match=r"strategy.unsharded\(\)"):
            torch.jit.script(block)
        with pytest.raises(RuntimeError, match=r"strategy.unsharded\(\)"):
            torch.jit.trace(lambda x: block(x), x)
        with model.trainer.strategy.unsharded():
            scripted, expected = torch.jit.script(block), block(x).detach()
        assert type(block) is Block
        assert_close(scripted(x).detach(), expected)

    options = {"activation_checkpointing_policy": "auto"}
    run(lambda: fit(hsdp("cpu", 2, options, precision="bf16-mixed"), Acting(script), 1), 2)


@needs_torchscript
def test_a_trace_from_before_the_run_follows_the_weights():
    def body():
        model, example = Net(), torch.ones(2, WIDTH)
        traced = torch.jit.trace(model.blocks[0], example)
        fit(hsdp("cpu"), model)
        assert_close(traced(example), model.blocks[0](example))

    run(body, 2)


@pytest.mark.parametrize("savers", [1, 2])
def test_safetensors_writes_the_whole_model_during_a_run(device, savers):
    safetensors = pytest.importorskip("safetensors.torch")

    class Saving(Net):
        def on_train_batch_end(self, *_):
            for factor in (2.0, 0.5):
                self.head.bias.data.mul_(factor)
                if rank() < savers:
                    self.written = safetensors.save(self.state_dict())

    def body():
        found = fit(hsdp(device), model := Saving(), 2)
        if rank() < savers:
            assert_equal(dict(sorted(safetensors.load(model.written).items())), dict(sorted(found.items())))

    run(body, 2)

"""What only a Fabric script can do."""

import gc
import inspect
import pickle
import runpy
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor

import lightning_hsdp
from lightning_hsdp import DiLoCo, read_checkpoint
from lightning_hsdp.cli.main import main
from lightning_hsdp.fabric import HSDPStrategy
from tests.adapters.ways import fabric_for, loss_of
from tests.ranks import ROOT, command, launch, run
from tests.support import (
    WIDTH,
    Block,
    Net,
    Traffic,
    alone,
    assert_close,
    assert_equal,
    batches,
    fit,
    hsdp,
    rank,
    weights,
)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


class Plain(Net):
    def configure_optimizers(self):
        return sgd(self)


def steps(fabric, model, optimizer, count=5):
    for batch in batches(count):
        optimizer.zero_grad()
        fabric.backward(loss_of(fabric, model, batch))
        optimizer.step()
    return weights(model)


def test_it_has_the_trainers_options():
    ours, trainers = (dict(inspect.signature(cls).parameters) for cls in (HSDPStrategy, lightning_hsdp.HSDPStrategy))
    del ours["precision"], trainers["precision_plugin"]
    plumbing = ("accelerator", "checkpoint_io")
    assert [p for p in ours.values() if p.name not in plumbing] == [
        p for p in trainers.values() if p.name not in plumbing
    ]


def adversaries(fabric):
    """Backwards that go through one model, the other, or both, and a frozen teacher."""
    torch.manual_seed(0)
    maker, judge = Net(), nn.Sequential(nn.Linear(11, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 1))
    teacher = fabric.to_device(Net(1).requires_grad_(False))
    (maker, making), (judge, judging) = fabric.setup(maker, sgd(maker)), fabric.setup(judge, sgd(judge))
    frozen = fabric.setup_module(Net(2).requires_grad_(False)) if isinstance(fabric.strategy, HSDPStrategy) else None
    frozen = frozen or fabric.to_device(Net(2).requires_grad_(False))
    for x, _ in fabric.to_device(batches(6)):
        made = maker(x)
        judge.zero_grad()
        fabric.backward(judge(teacher(x) + frozen(x)).tanh().mean())
        fabric.backward(-judge(made.detach()).tanh().mean())
        judging.step()
        maker.zero_grad()  # Between its forward and its backward.
        fabric.backward(judge(made).tanh().mean())
        making.step()
    return weights(maker), {
        name: value for name, value in weights(judge).items() if "running" not in name or rank() == 0
    }


def in_eval_mode_with_a_closure(fabric):
    model = fabric.setup_module(Net().eval())
    optimizer = fabric.setup_optimizers(sgd(model))
    for batch in batches(5):

        def closure(batch=batch):
            optimizer.zero_grad()
            fabric.backward(loss := loss_of(fabric, model, batch))
            return loss

        optimizer.step(closure)
    return weights(model)


def with_penalties_and_chosen_inputs(fabric):
    """Also weights that are clamped after a forward which no backward follows."""
    model = Net()
    model, optimizer = fabric.setup(model, sgd(model))
    params = list(model.parameters())
    for index, (x, y) in enumerate(fabric.to_device(batches(6))):
        (slope,) = torch.autograd.grad(model(x).tanh().sum(), params[3], create_graph=True)
        optimizer.zero_grad()
        fabric.backward(loss_of(fabric, model, (x, y)) + 0.01 * slope.square().mean(), inputs=params)
        optimizer.step()
        model(x)
        for param in model.parameters() if index > 3 else ():
            param.data.clamp_(-0.3, 0.3)
    return weights(model)


def with_features_from_a_frozen_model(fabric):
    model, judge, found = Net(), Net(1).requires_grad_(False), []
    judge.forward = lambda x: judge.blocks[1](judge.blocks[0](x[:, :WIDTH]))
    judge.blocks[0].up.register_forward_hook(lambda _, __, output: found.append(output))
    model, optimizer = fabric.setup(model, sgd(model))
    judge = fabric.setup_module(judge) if isinstance(fabric.strategy, HSDPStrategy) else fabric.to_device(judge)
    for x, _ in fabric.to_device(batches(5)):
        judge(model(x))
        fabric.backward(found.pop().square().mean())
        optimizer.step()
    return weights(model)


def with_other_norms(fabric):
    model = Net(scalar=True).to(fabric.device)  # Adagrad makes its state at once.
    (model, optimizer), norms = fabric.setup(model, torch.optim.Adagrad(model.parameters(), 0.1, 0, 0, 0.1)), []
    for batch, order in zip(batches(5), (1, 2, 3.5, float("inf"), 2), strict=True):
        fabric.backward(loss_of(fabric, model, batch))
        norms.append(fabric.clip_gradients(model, optimizer, max_norm=0.1, norm_type=order).cpu())
        optimizer.step()
        model.zero_grad()
    return weights(model), norms


def with_uneven_evaluation(fabric):
    model = Net()
    model, optimizer = fabric.setup(model, sgd(model))

    @torch.no_grad()
    def evaluate(batch):
        for _ in range(rank()):
            loss_of(fabric, model, batch)
            model.blocks[1](torch.ones(WIDTH, device=fabric.device))

    for batch in batches(5):
        for defer in (True, False):
            with fabric.no_backward_sync(model, defer):
                loss = loss_of(fabric, model, batch)
                evaluate(batch)
                fabric.backward(loss / 2)
            evaluate(batch)
        optimizer.step()
        optimizer.zero_grad()
        evaluate(batch)
    fabric.barrier()
    return weights(model)


@pytest.mark.slow
def test_loops_give_what_ddp_gives(device):
    def body():
        torch.set_default_dtype(torch.float64)  # A norm over batches of three magnifies rounding.
        loops = adversaries, in_eval_mode_with_a_closure, with_other_norms
        for loop in (*loops, with_penalties_and_chosen_inputs, with_features_from_a_frozen_model):
            for options in ({}, {"replica_sync": "fp32", "auto_wrap_policy": [Block, nn.Embedding]}):
                ours = loop(fabric_for(device, 2, options))
                assert_close({loop.__name__: ours}, {loop.__name__: loop(fabric_for(device, ddp=True))})

    run(body)


@pytest.mark.slow
def test_evaluation_may_be_uneven_at_any_point_of_a_step(device):
    zero2 = {"sharding_strategy": "HYBRID_SHARD_ZERO2"}
    cases = ({}, zero2, {**zero2, "accumulate_unsharded": True}, {"forward_prefetch": True})
    for result in run(lambda: [with_uneven_evaluation(fabric_for(device, 2, options)) for options in cases]):
        assert_close(result, [alone(device, Plain(), 5)] * len(cases))


def test_init_module_a_compiled_model_and_the_mesh():
    def body():
        fabric = fabric_for("cpu")
        with fabric.init_module(empty_init=True):
            first, second = Net(), Net(tied=True)
        assert all(param.is_meta for param in first.parameters())
        first, optimizer = fabric.setup(first, sgd(first))
        start, other = fabric.strategy.full_state_dict(first), fabric.setup_module(second)
        assert other.head.weight is other.embed.weight and first.device_mesh is fabric.strategy.device_mesh
        (plain := Net()).load_state_dict(start)
        compiled = fabric.setup(torch.compile(plain, backend="eager"), sgd(plain))
        assert_close(steps(fabric, *compiled), steps(fabric, first, optimizer))

    run(body, 2)


def test_no_backward_sync_keeps_gradients_inside_the_replica():
    def body():
        fabric, model = fabric_for("cpu"), Net()
        model, _ = fabric.setup(model, sgd(model))
        crossings = []
        for defer in (True, False):
            with fabric.no_backward_sync(model, defer), Traffic() as traffic:
                fabric.backward(loss_of(fabric, model, batches()[0]))
            crossings.append(traffic.counts()["allreduce"])
        return crossings

    assert all(deferred == 0 and last >= 4 for deferred, last in run(body))


def test_several_models_resume_and_the_tools_read_them(kind):
    def train(path, count):
        fabric = fabric_for("cpu", 2, {"state_dict_type": kind, "replica_sync": DiLoCo(2)})
        state = {"step": 0, "own": None, "plain": nn.Linear(2, 2)}
        for name in ("one", "two"):
            model = Net(seed=len(name) + 5 * bool(path), tied=name == "two")
            state[name], state[f"{name} optimizer"] = fabric.setup(model, sgd(model))
        if path:
            assert fabric.load(path, state) == {"extra": [1]}
            assert (state["step"], state["own"]) == (3, {"rank": rank()})
        for _ in range(count):
            found = [steps(fabric, state[name], state[f"{name} optimizer"], 3) for name in ("one", "two")]
            if not path and not state["step"]:
                state.update(step=3, own={"rank": rank()})
                fabric.save("saved.ckpt", {**state, "extra": [1]})
                saved = found
        return found if path else (found, saved)

    def body():
        unbroken, saved = train(None, 2)
        assert_equal(train("saved.ckpt", 1), unbroken)
        return saved

    one, two = run(body)[0]
    checkpoint = read_checkpoint("saved.ckpt")
    assert_equal([checkpoint["one"], checkpoint["two"], checkpoint["step"]], [one, two, 3])
    for arguments in (["inspect"], ["verify"], ["consolidate", "file.ckpt"], ["export", "out", "--prefix=two"]):
        assert main([arguments[0], "saved.ckpt", *arguments[1:]]) == 0
    assert_equal([torch.load("file.ckpt")["one"], load_file("out/model.safetensors")], [one, two])


def test_checkpoints_move_to_and_from_ddp_and_the_trainer():
    def set_up(ddp, seed):
        fabric, model = fabric_for("cpu", ddp=ddp), Net(seed)
        return fabric, *fabric.setup(model, sgd(model))

    def body():
        for ddp in (False, True):
            fabric, model, optimizer = set_up(ddp, 0)
            saved = steps(fabric, model, optimizer)
            fabric.save("saved.ckpt", {"model": model, "optimizer": optimizer})
            expected = steps(fabric, model, optimizer)
            fabric, model, optimizer = set_up(not ddp, 1)
            fabric.load("saved.ckpt", {"model": model, "optimizer": optimizer})
            assert_close(steps(fabric, model, optimizer), expected)
            fabric, model, optimizer = set_up(False, 2)
            by_hand = fabric.load("saved.ckpt")
            model.load_state_dict(by_hand["model"])
            optimizer.load_state_dict(by_hand["optimizer"])
            assert_close(steps(fabric, model, optimizer), expected)
        fabric.save("part.ckpt", {"model": model}, filter={"model": lambda name, _: "head" in name})
        assert list(read_checkpoint("part.ckpt")["model"]) == ["head.weight", "head.bias"]
        torch.save(saved, f"raw{rank()}.pt")
        fabric.load_raw("raw0.pt", model)
        assert_equal(weights(model), saved)
        fabric.save("ours.ckpt", {"model": model})
        assert_equal(weights(lightning_hsdp.load_from_checkpoint(Net, "ours.ckpt")), saved)
        trained = fit(trainer := hsdp("cpu"), Net())
        trainer.save_checkpoint("trainer.ckpt")
        fabric.load("trainer.ckpt", {"state_dict": model})
        assert_equal(weights(model), trained)

    run(body, 2)


def unwrapped_optimizer(fabric, model):
    steps(fabric, model, sgd(model))


def save_on_one_rank(fabric, model):
    fabric.save("saved.ckpt", {"model": model}) if fabric.is_global_zero else loss_of(fabric, model, batches()[0])


def step_on_copies(fabric, model):
    optimizer = fabric.setup_optimizers(sgd(model))
    with fabric.strategy.unsharded():
        optimizer.step()


def misspelled_class(fabric, model):
    fabric = fabric_for("cpu", 2, {"auto_wrap_policy": ["Block", "Blok"]})
    loss_of(fabric, fabric.setup_module(Net()), batches()[0])


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (unwrapped_optimizer, RuntimeError, "fabric.setup_optimizers"),
        (save_on_one_rank, RuntimeError, "on every rank"),
        (step_on_copies, RuntimeError, "Training cannot run inside"),
        (misspelled_class, ValueError, "'Blok' matches none"),
        (lambda _, model: pickle.dumps(model), TypeError, "cannot be copied"),
        (lambda fabric, model: fabric.setup_module(model.blocks[0]), ValueError, "already been set up"),
        (lambda fabric, model: fabric.save("saved.ckpt", {"hsdp": model}), ValueError, "strategy's own"),
    ],
)
def test_mistakes_are_refused_on_every_rank(mistake, error, message):
    def body():
        fabric = fabric_for("cpu")
        with pytest.raises(error, match=message):
            mistake(fabric, fabric.setup_module(Net()))

    run(body, 2)


def test_a_dropped_model_is_freed():
    def body():
        fabric = fabric_for("cpu")
        model = fabric.setup_module(nn.Sequential(Block(), Block()))
        fabric.backward(model(torch.ones(WIDTH)).sum())
        shard = weakref.ref(next(model.parameters()))
        del model
        gc.collect()
        return shard() is None

    assert run(body, 2) == [True, True]


@pytest.mark.slow
def test_the_example_trains_and_resumes():
    script = ROOT / "examples" / "fabric.py"
    command(script)
    job = launch(lambda: runpy.run_path(str(script), run_name="__main__") and None)
    assert job.codes == [0] * 4 and "Epoch 4: loss" in job.logs[0], job


SCRIPT = """
import lightning as L, torch
from lightning_hsdp.fabric import HSDPStrategy
fabric = L.Fabric(accelerator="cpu", devices=2, strategy=HSDPStrategy(async_save=True, state_dict_type="sharded"))
fabric.launch()
model = fabric.setup_module(torch.nn.Linear(999, 999))
fabric.save("saved.ckpt", {"model": model, "step": 7})
if FAILS and fabric.global_rank == 1:
    raise ValueError("Out of cheese")
if FAILS:
    model(torch.ones(999))
"""


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.slow
def test_a_script_that_ends_finishes_its_saves_and_names_a_failed_rank(fails):
    Path("script.py").write_text(SCRIPT.replace("FAILS", str(fails)))
    output = command("script.py", check=not fails)
    assert read_checkpoint("saved.ckpt")["step"] == 7
    assert ("Rank 1 failed first, with ValueError: Out of cheese" in output) == fails, output


LAST_READ = """
import lightning as L, time, torch
from lightning_hsdp.fabric import HSDPStrategy
fabric = L.Fabric(accelerator="cpu", devices=2, strategy=HSDPStrategy())
fabric.launch()
torch.manual_seed(0)
model = fabric.setup_module(torch.nn.Linear(9, 9))
if fabric.is_global_zero:
    time.sleep(1)
    torch.save(model.state_dict(), "weights.pt")
"""


@pytest.mark.slow
def test_a_rank_that_has_ended_its_script_still_serves_the_others():
    Path("script.py").write_text(LAST_READ)
    command("script.py")
    torch.manual_seed(0)
    assert_equal(dict(torch.load("weights.pt")), dict(nn.Linear(9, 9).state_dict()))


def test_the_optimizers_zero_grad_drops_what_accumulate_unsharded_has_kept(device):
    def body(**arguments):
        fabric, model = fabric_for(device, **arguments), Net()
        model, optimizer = fabric.setup(model, sgd(model))
        with fabric.no_backward_sync(model):
            fabric.backward(100 * loss_of(fabric, model, batches()[0]))
        return steps(fabric, model, optimizer)

    for ours, theirs in run(lambda: (body(options={"accumulate_unsharded": True}), body(ddp=True)), world=2):
        assert_close(ours, theirs)


def test_entries_that_are_not_asked_for_come_back_whole(kind):
    def body():
        fabric = fabric_for("cpu", options={"state_dict_type": kind})
        first, second = fabric.setup_module(Net(1)), fabric.setup_module(Net(2))
        fabric.save("two.ckpt", {"first": first, "second": second})
        with fabric.init_module(empty_init=True):
            empty = Net()
        with pytest.raises(ValueError, match=r"after `fabric\.setup`"):
            fabric.load("two.ckpt", {"first": empty})
        return dict(fabric.load("two.ckpt", {"first": first})["second"])

    for rest in run(body, world=2):
        assert_equal(rest, weights(Net(2)))
    before_launch = HSDPStrategy()
    assert_equal(dict(before_launch.load_checkpoint("two.ckpt")["second"]), weights(Net(2)))
    with pytest.raises(RuntimeError, match="only on the ranks"):
        before_launch.load_checkpoint("two.ckpt", {"first": Net()})


def test_one_ranks_shards_are_not_taken_for_the_model():
    def body():
        fabric = fabric_for("cpu")
        model = fabric.setup_module(Net())
        parts = {key: DTensor.from_local(p.to_local(), p.device_mesh, p.placements, shape=p.shape, stride=p.stride())
                 for key, p in model.state_dict().items()}  # fmt: skip
        torch.save(parts, f"{rank()}.pt")
        fabric.barrier()
        model.load_state_dict(torch.load(f"{rank()}.pt"))
        with pytest.raises(ValueError, match="one rank's shards"):
            model.load_state_dict(torch.load(f"{1 - rank()}.pt"))
        with pytest.raises(ValueError, match="one rank's shards"):
            fabric.load_raw("0.pt", model)
        return weights(model)

    for kept in run(body, world=2):
        assert_equal(kept, weights(Net()))

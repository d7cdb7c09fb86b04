"""Libraries copy and pickle a strategy, or the Trainer around it, after a run."""

import copy
import pickle

import lightning as L
import pytest

from tests.adapters.test_pytorch_lightning import OldNet
from tests.adapters.ways import WAYS, fabric_for, loss_of, trainer_parts
from tests.ranks import command, run
from tests.support import QUIET, Net, alone, assert_close, assert_equal, batches, fit, hsdp, placement, weights


def reloaded(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize(("way", "net"), [(WAYS[0], Net), (WAYS[1], OldNet)], ids=WAYS[:2])
def test_a_copy_of_a_used_strategy_has_its_options_and_trains(way, net):
    def body():
        lightning, ours, _ = trainer_parts(way)

        def trainer_with(strategy, **arguments):
            arguments |= {"max_epochs": 1, "enable_checkpointing": False, "use_distributed_sampler": False}
            return lightning.Trainer(strategy=strategy, **QUIET, **arguments)

        strategy = ours.HSDPStrategy(2, replica_sync="fp32", **placement("cpu"))
        trained = fit(trainer := trainer_with(strategy, gradient_clip_val=0.1), net(optimizer="adamw"), 2)
        found = []
        for other in (copy.deepcopy(strategy), reloaded(strategy), reloaded(trainer).strategy):
            assert other.settings == strategy.settings
            assert_equal(weights(other.lightning_module), trained)
            other.accelerator = None  # Lightning takes no strategy that has both an accelerator and CPU devices.
            found.append(fit(trainer_with(other), net(), 2))
        assert len(trainer.optimizers) == 1
        trainer.save_checkpoint("saved.ckpt")
        return found

    assert_close(run(body)[0], [alone("cpu", Net(), 2)] * 3)


def test_a_strategy_can_be_copied_during_a_run_and_with_a_model_that_stays_sharded():
    class Copying(Net):
        def on_train_epoch_end(self):
            assert copy.copy(self.trainer.strategy).settings == self.trainer.strategy.settings

    def body():
        trained = fit(trainer := hsdp("cpu", 2, {"unshard_after_run": False}, precision="16-mixed"), Copying(), 2)
        other = copy.deepcopy(trainer.strategy)
        assert_equal(weights(other.lightning_module), trained)
        assert other.precision_plugin.scaler.get_scale() == trainer.precision_plugin.scaler.get_scale()

    run(body, 2)


def test_a_copy_of_fabrics_strategy_launches_again():
    def one_step(fabric):
        wrapped, optimizer = fabric.setup(model := Net(), model.configure_optimizers())
        fabric.backward(loss_of(fabric, wrapped, batches(1)[0]))
        optimizer.step()
        return weights(model)

    def body():
        first = one_step(fabric := fabric_for("cpu"))
        strategy = reloaded(copy.deepcopy(fabric.strategy))
        strategy.accelerator = None
        (other := L.Fabric(strategy=strategy, devices=2)).launch()
        return first, one_step(other)

    assert_close(run(body, 2)[0], (alone("cpu", Net(), 1),) * 2)


SCRIPT = """
import copy, pickle
import lightning as L
import lightning_hsdp
from lightning.pytorch.demos.boring_classes import BoringModel

trainer = L.Trainer(accelerator="cpu", devices=2, strategy="hsdp", max_steps=1, logger=False)
trainer.fit(BoringModel())
other = pickle.loads(pickle.dumps(copy.deepcopy(trainer.strategy)))
if trainer.is_global_zero:
    print("processes:", len(trainer.strategy.launcher.procs), len(other.launcher.procs))
"""


@pytest.mark.slow
def test_a_copy_leaves_the_launchers_processes_behind(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert "processes: 1 0" in command("script.py", deadline=120)

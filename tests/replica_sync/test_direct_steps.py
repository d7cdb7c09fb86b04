"""DiLoCo with optimizer steps that do not go through Lightning's wrapper."""

import lightning as L
import pytest
import torch

from lightning_hsdp import DiLoCo
from tests.optimizers.test_libraries import installed
from tests.ranks import run
from tests.support import Net, assert_close, assert_equal, fit, hsdp, rank


class Manual(Net):
    automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(self.loss(batch))
        self.optimizers(use_pl_optimizer=False).step()
        self.zero_grad()


class InHook(Manual):
    def training_step(self, batch, index):
        self.manual_backward(self.loss(batch))

    def on_train_batch_end(self, *_):
        self.optimizers(use_pl_optimizer=False).step()
        self.zero_grad()


class Overriding(Net):
    def optimizer_step(self, epoch, index, optimizer, closure):
        optimizer.optimizer.step(closure)


@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.slow
def test_they_give_the_result_of_ordinary_steps(device, delay):
    def body():
        def result(cls, layout="auto"):
            return fit(hsdp(device, 2, {"replica_sync": DiLoCo(3, delay=delay), "optimizer_layout": layout}), cls(), 9)

        found = [*map(result, (Manual, InHook, Overriding)), result(Manual, "owners"), result(Manual, "whole")]
        assert_close(found, [result(Net)] * 5)
        return found

    results = run(body)
    assert_equal(results, [results[0]] * 4)


@pytest.mark.parametrize("delay", [0, 2])
def test_a_round_that_is_due_at_a_save_resumes_bit_equal(delay):
    class Saving(L.Callback):
        def on_train_epoch_end(self, trainer, _):
            trainer.save_checkpoint(f"{trainer.current_epoch}.ckpt")

    def body():
        def result(path, **arguments):
            trainer = hsdp("cpu", 1, {"replica_sync": DiLoCo(3, delay=delay)}, max_epochs=3, **arguments)
            return fit(trainer, InHook(bool(path)), 3, ckpt_path=path)

        unbroken = result(None, callbacks=[Saving()], enable_checkpointing=False)
        assert_equal(result("0.ckpt"), unbroken)

    run(body, 2)


@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.slow
def test_a_wrappers_step_counts_once(device, delay):
    """Both wrappers are set so that they change nothing."""
    library = installed("pytorch_optimizer")

    class Plain(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Looking(Plain):
        def configure_optimizers(self):
            return library.Lookahead(super().configure_optimizers(), k=100)

    class LookingDirectly(Manual, Looking):
        pass

    class Sharp(Manual):
        def configure_optimizers(self):
            return library.SAM(self.parameters(), torch.optim.SGD, rho=0.0, lr=0.1)

        def training_step(self, batch, index):
            optimizer = self.optimizers(use_pl_optimizer=False)
            for take_step in (optimizer.first_step, optimizer.second_step):
                self.manual_backward(self.loss(batch))
                take_step(zero_grad=True)

    def body():
        def result(cls):
            return fit(hsdp(device, 2, {"replica_sync": DiLoCo(3, delay=delay)}), cls(), 8)

        assert_close([*map(result, (Looking, LookingDirectly, Sharp))], [result(Plain)] * 3)

    run(body)


@pytest.mark.parametrize("readers", [(0,), (0, 3)])
def test_a_weight_that_some_ranks_read_after_a_step_is_not_changed_by_the_round_meanwhile(readers):
    class Reading(Net):
        def training_step(self, batch, index):
            self.manual_backward(self.loss(batch))
            self.optimizers(use_pl_optimizer=False).step()
            self.zero_grad()
            if rank() in self.readers:
                self.seen.append(self.blocks[0].state_dict().popitem()[1].full_tensor().clone())

    def seen_by(readers):
        model = Reading()
        model.automatic_optimization = False
        model.readers = readers
        model.seen = []
        fit(hsdp("cpu", 2, {"replica_sync": DiLoCo(1), "timeout": 30}), model, 3)
        return model.seen

    def body():
        return seen_by(readers), seen_by(range(4))

    results = run(body)
    for reader in readers:
        assert len(results[reader][0]) == 3
        assert_equal(*results[reader])

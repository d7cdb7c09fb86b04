"""Training the small model with any optimizer in float64, on ranks and in one process."""

import re

import torch

from tests.support import Net, batches, loader, logged, single, staying_sharded, weights

# Optimizer steps in an epoch. Two epochs pass Lookahead's first synchronization.
STEPS = 3


class Tuned(Net):
    """``make`` gets the module, and returns what `configure_optimizers` does."""

    def __init__(self, make, **arguments):
        super().__init__(**arguments)
        self.make = make
        self.double()

    def configure_optimizers(self):
        return self.make(self)

    def on_train_start(self):
        for optimizer in self.trainer.optimizers:  # A schedule-free one must be told.
            getattr(optimizer, "train", lambda: None)()


def matrices(module):
    return [param for param in module.parameters() if param.ndim == 2]


def layouts_in(lines):
    return [found[1] for line in lines if (found := re.match(r"  Optimizer: .*?, (?:now )?on (\w+)", line))]


def in_one_process(device, build, epochs=2, **arguments):
    single(device, max_epochs=epochs, precision="64-true", **arguments).fit(
        model := build(), loader(batches(STEPS, 0, 1))
    )
    return weights(model)


def resumed_in_one_process(device, build):
    """For an optimizer that leaves some of its state out of its checkpoints."""
    for epoch, path in enumerate((None, "alone.ckpt")):
        trainer = single(device, max_epochs=epoch + 1, precision="64-true")
        trainer.fit(model := build(), loader(batches(STEPS, 0, 1)), ckpt_path=path, weights_only=False)
        trainer.save_checkpoint("alone.ckpt")
    return weights(model)


def across_meshes(device, build, runs=((2, {}), (4, {})), split=True, **arguments):
    """An epoch for each shard size and options, resumed from the one before. Returns the weights and rank 0's layouts.

    Without ``split``, each rank gets the whole batch, so that the mean gradient is one process's to the last bit.
    """
    data = loader(batches(STEPS) if split else batches(STEPS, 0, 1))
    with logged() as lines:
        for epoch, (shard_size, options) in enumerate(runs):
            options = {"state_dict_type": "sharded", "weights_only": False, "timeout": 60, **options}
            trainer = staying_sharded(
                device, shard_size, options, max_epochs=epoch + 1, precision="64-true", **arguments
            )
            trainer.fit(model := build(), data, ckpt_path=f"{epoch - 1}.ckpt" if epoch else None)
            trainer.save_checkpoint(f"{epoch}.ckpt")
    return weights(model), layouts_in(lines)


def gap(actual, expected, start):
    """The largest difference, as a share of the largest distance that a weight has moved."""
    moved = max((expected[key] - start[key]).abs().max() for key in expected)
    return float(max((actual[key] - expected[key]).abs().nan_to_num(torch.inf).max() for key in expected) / moved)


def assert_matches(actual, expected, build, tolerance=1e-7):
    """Against how far training has moved the weights, so that a small learning rate hides nothing."""
    assert gap(actual, expected, weights(build())) < tolerance


class ByRows(torch.optim.Optimizer):
    """Momentum with rows of one length. It needs whole tensors, and subclasses add a habit."""

    def __init__(self, params, lr=0.05, **defaults):
        super().__init__(params, {"lr": lr, **defaults})

    def due(self):
        return [(group, param) for group in self.param_groups for param in group["params"] if param.grad is not None]

    def scale(self, group, param):
        return 1.0

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            self.loss = closure and closure()
        for group, param in self.due():
            state = self.state[param]
            state["step"] = state.get("step", 0) + 1
            state["sum"] = 0.9 * state.get("sum", 0) + param.grad
            state["columns"] = 0.9 * state.get("columns", 0) + param.grad.square().sum(0)
            param -= group["lr"] * self.scale(group, param) * state["sum"] / (state["columns"].sqrt() + 0.1)
        return vars(self).pop("loss")

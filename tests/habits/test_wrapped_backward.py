"""The strategy starts a backward directly, but only if nothing has been put on the usual way to autograd."""

import functools
from contextlib import nullcontext
from unittest import mock

import lightning as L
import torch

from lightning_hsdp.engine.backward import router
from tests.adapters.test_fabric import Plain, sgd, steps
from tests.adapters.ways import fabric_for
from tests.ranks import run, run_fresh
from tests.support import Net, assert_close, ddp, fit, hsdp


def doubling(owner, position):
    original = owner.backward

    @functools.wraps(original)
    def backward(*args, **kwargs):
        return original(*args[:position], 2 * args[position], *args[position + 1 :], **kwargs)

    return mock.patch.object(owner, "backward", backward)


def test_a_wrapper_anywhere_on_the_way_has_the_effect_that_it_has_under_ddp():
    def trained(trainer, place):
        model = Net()
        places = [(torch.Tensor, 0), (torch.autograd, 0), (L.LightningModule, 1), (model, 0)]
        places += [(trainer.precision_plugin, 0)]
        with doubling(*places[place]):
            return fit(trainer, model, 2)

    def with_fabric(place):
        fabric = fabric_for("cpu")
        module = Plain()
        model, optimizer = fabric.setup(module, sgd(module))
        with doubling(*[(torch.Tensor, 0), (fabric.strategy.precision, 0)][place]):
            found = steps(fabric, model, optimizer, 2)
        fabric.strategy.teardown()
        return found

    def body():
        expected = trained(ddp("cpu"), 0)
        assert not torch.allclose(expected["head.weight"], fit(ddp("cpu"), Net(), 2)["head.weight"])
        assert_close([trained(hsdp("cpu"), place) for place in range(5)], [expected] * 5)
        assert_close(with_fabric(1), with_fabric(0))

    run(body, 2)


def test_the_usual_backward_does_not_come_through_the_patch():
    def routed(wrapper):
        with mock.patch.object(router, "run_backward", wraps=router.run_backward) as on_backward, wrapper:
            fit(hsdp("cpu"), Net(), 2)
            fabric = fabric_for("cpu")
            module = Plain()
            steps(fabric, *fabric.setup(module, sgd(module)), 1)
            fabric.strategy.teardown()
        return on_backward.call_count

    def body():
        return [routed(doubling(torch.Tensor, 0)), routed(nullcontext())]

    assert run_fresh(body, 1) == [[3, 0]]

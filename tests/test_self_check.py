"""On an untested torch, set-up tries the engine's assumptions, and refuses to train if one no longer holds."""

import warnings
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param, _fsdp_param_group

from lightning_hsdp._torch import names
from lightning_hsdp.engine import self_check
from tests.ranks import run, run_fresh
from tests.support import Net, batches, fit, hsdp, loader, rank

Group = _fsdp_param_group.FSDPParamGroup


def untested():
    return mock.patch.object(names, "TESTED", ("1.0",))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shard_size", "precision", "options"),
    [
        (2, "bf16-mixed", {}),
        (1, "32-true", {"tensor_parallel_size": 2, "tensor_parallel_plan": {"head": "colwise_gather_output"}}),
    ],
    ids=["2x2 in half", "with a tensor axis"],
)
def test_an_untested_torch_that_passes_gets_one_warning_and_the_same_result(device, shard_size, precision, options):
    def train():
        torch.manual_seed(0)
        model = Net()
        size = options.get("tensor_parallel_size", 1)
        hsdp(device, shard_size, options, precision=precision).fit(model, loader(batches(1, rank() // size, 4 // size)))
        return model.state_dict(), torch.get_rng_state()

    def body():
        expected = train()
        spy = mock.patch.object(self_check, "run_self_check", wraps=self_check.run_self_check)
        with untested(), spy as checking, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                torch.testing.assert_close(train(), expected, rtol=0, atol=0)
        return checking.call_count, sum("is untested, but has passed" in str(each.message) for each in caught)

    assert run(body) == [(1, 1), (1, 0), (1, 0), (1, 0)]


def with_another_argument():
    original = Group.unshard
    return mock.patch.object(Group, "unshard", lambda self, async_op=False, stream=None: original(self, async_op))


def going_round_an_override():
    def wait_for_unshard(self):
        self._to_unsharded = lambda: Group._to_unsharded(self)
        original(self)

    original = Group.wait_for_unshard
    return mock.patch.object(Group, "wait_for_unshard", wait_for_unshard)


def never_freeing():
    return mock.patch.object(_fsdp_param.FSDPParam, "free_unsharded_param", lambda self: None)


def ignoring_the_sum_so_far():
    original = Group.post_backward

    def post_backward(self, *unused):
        self._partial_reduce_output = None
        return original(self)

    return mock.patch.object(Group, "post_backward", post_backward)


def gathering_stale_weights():
    original = _fsdp_param.FSDPParam.all_gather_inputs.fget

    def all_gather_inputs(self):
        self._sharded_param_data = vars(self).setdefault("first_values", self._sharded_param_data.clone())
        return original(self)

    return mock.patch.object(_fsdp_param.FSDPParam, "all_gather_inputs", property(all_gather_inputs))


CHANGES = {
    with_another_argument: "has changed the arguments of `FSDPParamGroup.unshard`",
    going_round_an_override: "has failed the self-check",
    gathering_stale_weights: "has failed the self-check",
    never_freeing: "were not freed",
    ignoring_the_sum_so_far: "The gradients differ",
}


def test_an_untested_torch_that_works_in_another_way_is_refused_on_every_rank():
    def body():
        for change, message in CHANGES.items():
            with untested(), change(), pytest.raises(RuntimeError, match=message) as raised:
                fit(hsdp("cpu", 2), Net(), 1)
            assert "is tested with torch 1.0. Install one of those." in str(raised.value)

    run_fresh(body)

"""What split layers and sharded RNNs change in the process ends with them."""

import gc
import warnings

from torch import nn
from torch._dynamo import trace_rules

from lightning_hsdp.parallel import unsplit
from lightning_hsdp.parallel.tensor.activations import split_activations
from lightning_hsdp.sharding.hooks import keep_weights_apart
from lightning_hsdp.support.patches import Patches
from tests.ranks import run_fresh


def test_the_compiler_knows_of_split_activations_only_under_their_lease():
    def state():
        gc.collect()
        return (
            trace_rules.is_callable_allowed(unsplit),
            trace_rules.is_callable_disallowed(unsplit),
            hasattr(nn.Module.register_buffer, "__wrapped__"),
        )

    def body():
        found = [state()]
        for _ in range(2):
            with Patches() as patches:
                split_activations.keep_for(patches)
                found.append(state())
            found.append(state())
        return found

    untouched, patched = (False, False, False), (True, False, True)
    assert run_fresh(body, 1)[0] == [untouched, patched, untouched, patched, untouched]


def test_the_filter_for_cudnns_warning_lasts_until_the_last_rnn_is_released():
    def body():
        before = list(warnings.filters)
        with Patches() as first:
            keep_weights_apart(nn.GRU(2, 2), first)
            with Patches() as second:
                keep_weights_apart(nn.GRU(2, 2), second)
            assert "RNN module weights" in warnings.filters[0][1].pattern
        assert warnings.filters == before

    run_fresh(body, 1)

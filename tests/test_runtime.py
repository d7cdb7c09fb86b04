"""Process-wide state has one owner and an end."""

import copy
import gc
import pickle
import types

import lightning as L
import pytest
import torch
import torch.distributed as dist

from lightning_hsdp import runtime
from lightning_hsdp.support.patch_table import TABLE
from tests.ranks import command, run_fresh
from tests.support import Net, batches, fit, hsdp, loader
from tests.traces import traces

library = types.ModuleType("library")
library.trace = lambda: "original"
# The registered strategies, and the import hook that registers them with `pytorch_lightning`.
REGISTRATION = {"sys.meta_path"}


@runtime.shared
def patched(patches):
    patches.wrap(library, "jit.trace", lambda original: f"patched {original()}")
    return []


def test_a_patch_lasts_until_its_last_lease_is_gone():
    first, second = patched.lease(), patched.lease()
    first.state.append("shared")
    del first
    assert (library.trace(), second.state, patched.current) == ("patched original", ["shared"], ["shared"])
    del second
    assert (library.trace(), patched.current) == ("original", None)
    assert patched.lease().state == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda user: pickle.loads(pickle.dumps(user))])
def test_a_copy_of_a_user_keeps_the_patch(duplicate):
    user = duplicate({"lease": patched.lease()})
    assert library.trace() == "patched original"
    user.clear()
    assert library.trace() == "original"


def test_undoing_a_patch_keeps_a_later_one_of_another_library(monkeypatch):
    monkeypatch.setattr(library, "trace", library.trace)
    lease = patched.lease()
    ours = library.trace
    library.trace = lambda: f"theirs {ours()}"
    del lease
    assert library.trace() == "theirs original"


@pytest.mark.slow
def test_importing_the_package_only_registers_the_strategy():
    output = command("-c", "from tests.traces import import_the_package; import_the_package()")
    assert f"Traces: {sorted(REGISTRATION)} True True" in output


# Other names under which torch has imported a table that we add to.
ALIASES = {
    "_optim_foreach_supported_types": "_foreach_supported_types",
    "_util_foreach_supported_types": "_foreach_supported_types",
    "existing_custom_ops": "_local_scalar_dense",
}


def has_row(trace):
    owner, _, name = trace.partition(".")
    name = "collectives" if owner == "ProcessGroup" else ALIASES.get(name, name)
    return name in {row.rpartition(".")[2] for row in TABLE}


@pytest.mark.quick
def test_each_change_has_a_row_and_torch_is_as_before_once_the_last_sharded_model_is_gone(device):
    class Looking(L.Callback):
        def on_before_optimizer_step(self, *_):
            during.update(traces())

    def left():
        gc.collect()
        return traces() - REGISTRATION

    def body():
        split = {"tensor_parallel_size": 2, "tensor_parallel_plan": {"head": "colwise_gather_output"}}
        trainer = hsdp(device, 1, {"forward_prefetch": True, **split}, callbacks=[Looking()])
        trainer.fit(whole := Net(optimizer="adamw"), loader(batches(1, 0, 1)))
        # The optimizer's state is still sharded, and the strategy may run again.
        assert {
            trace for trace in left() if trace.startswith(("Tensor.", "Parameter.", "ProcessGroup.", "autograd."))
        } == set()
        del trainer, whole
        assert left() == set()

        fit(hsdp(device, 2, {"unshard_after_run": False}), sharded := Net(), 1)
        assert {"Tensor.data", "autograd._engine_run_backward"} <= left()
        del sharded
        assert left() == set()
        dist.all_reduce(total := torch.ones((), device=hsdp(device).strategy.root_device))
        assert total == 2
        return during - REGISTRATION

    during = set()
    changed = run_fresh(body, 2)[0]
    assert len(changed) > 30
    assert " ".join(trace for trace in changed if not has_row(trace)) == ""

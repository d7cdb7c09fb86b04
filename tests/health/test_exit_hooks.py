"""The exit hooks of the lifeline and of delayed rounds exist during a run, and only then."""

import atexit
from collections import Counter
from unittest import mock

from lightning_hsdp import DiLoCo
from lightning_hsdp.health import lifeline
from lightning_hsdp.replica_sync import executors
from tests.ranks import run_fresh
from tests.support import Net, fit, hsdp


def modules_of(function):
    """Those of the hooks with which the watched ``function`` has been called, among the two that are tested here."""
    modules = (getattr(call.args[0], "__module__", None) for call in function.call_args_list)
    return Counter(module for module in modules if module in (lifeline.__name__, executors.__name__))


def test_each_run_registers_its_exit_hooks_and_removes_them():
    def body():
        class Watching(Net):
            def on_train_batch_end(self, *_):
                assert (modules_of(register) - modules_of(unregister))[lifeline.__name__] == 1
                links.append(self.trainer.strategy.job.link)

        links = []
        for _ in range(2):
            with (
                mock.patch.object(atexit, "register", wraps=atexit.register) as register,
                mock.patch.object(atexit, "unregister", wraps=atexit.unregister) as unregister,
            ):
                fit(hsdp("cpu", 1, {"replica_sync": DiLoCo(2, delay=1)}), Watching())
                links[-1].round_executor.join()
            assert len(modules_of(register)) == 2
            assert modules_of(unregister) == modules_of(register)

    run_fresh(body, 2)

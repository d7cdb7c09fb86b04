"""The exit hooks of the lifeline and of delayed rounds exist during a run, and only then."""

import atexit
from unittest import mock

from lightning_hsdp import DiLoCo
from tests.ranks import run_fresh
from tests.support import Net, fit, hsdp


def test_each_run_registers_its_exit_hooks_and_removes_them():
    def body():
        def active():
            hooks = [call.args[0] for call in register.call_args_list]
            for call in unregister.call_args_list:
                if call.args[0] in hooks:
                    hooks.remove(call.args[0])
            modules = [getattr(hook, "__module__", "") for hook in hooks]
            return sorted(name for name in modules if name.startswith(("lightning_hsdp.health", "lightning_hsdp.rep")))

        class Watching(Net):
            def on_train_batch_end(self, *_):
                self.hooks = active()

        with (
            mock.patch.object(atexit, "register", wraps=atexit.register) as register,
            mock.patch.object(atexit, "unregister", wraps=atexit.unregister) as unregister,
        ):
            for _ in range(2):
                model = Watching()
                fit(hsdp("cpu", 1, {"replica_sync": DiLoCo(2, delay=1)}), model)
                assert model.hooks == ["lightning_hsdp.health.lifeline", "lightning_hsdp.replica_sync.executors"]
                assert active() == []

    run_fresh(body, 2)

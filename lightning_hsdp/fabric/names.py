"""The private names and the signatures that the Fabric adapter relies on."""

from lightning.fabric import __version__

from lightning_hsdp.lightning_check import check_lightning
from lightning_hsdp.support.libraries import check_names

_FABRIC = "lightning.fabric"
NAMES = {
    "lightning.pytorch:LightningModule": "_device_mesh",
    "lightning.pytorch.core.saving": "_load_state",
    "threading": "_register_atexit _threading_atexits",
    f"{_FABRIC}.strategies:DDPStrategy": "_configure_launcher _launcher _precision _backward_sync_control _set_world_ranks _process_group_backend _get_process_group_backend",
    f"{_FABRIC}.strategies.launchers.multiprocessing": "_MultiProcessingLauncher",
    f"{_FABRIC}.strategies.strategy": "_BackwardSyncControl",
    f"{_FABRIC}.wrappers": "_FabricOptimizer",
    f"{_FABRIC}.wrappers:_FabricModule": "_original_module _forward_module _strategy _register_backward_hook",
}
# The parameters of what we override, wrap, replace or call by position. After "...", there may be more.
SIGNATURES = {
    f"{_FABRIC}.strategies:DDPStrategy": {
        "__init__": "accelerator parallel_devices cluster_environment checkpoint_io precision process_group_backend timeout ...",
        "_configure_launcher": "",
        "setup_environment": "",
        "module_init_context": "empty_init",
        "module_to_device": "module",
        "setup_module": "module",
        "setup_optimizer": "optimizer",
        "process_dataloader": "dataloader",
        "backward": "tensor module args kwargs",
        "clip_gradients_norm": "module optimizer max_norm norm_type error_if_nonfinite",
        "clip_gradients_value": "module optimizer clip_val",
        "optimizer_step": "optimizer kwargs",
        "all_reduce": "tensor group reduce_op",
        "all_gather": "tensor group sync_grads",
        "broadcast": "obj src",
        "save_checkpoint": "path state storage_options filter",
        "load_checkpoint": "path state strict weights_only",
    },
    f"{_FABRIC}.strategies.launchers.multiprocessing:_MultiProcessingLauncher": {
        "__init__": "strategy start_method",
        "launch": "function args kwargs",
    },
    f"{_FABRIC}.strategies.strategy:_BackwardSyncControl": {"no_backward_sync": "module enabled"},
    f"{_FABRIC}.wrappers:_FabricModule": {"_register_backward_hook": "tensor", "zero_grad": "set_to_none"},
}
_TESTED = ("2.6",)


def check_version() -> None:
    """At set-up: on an untested version, run the checks in `assumptions.py`."""
    check_lightning(__version__, _TESTED, f"{__package__}.assumptions")


check_names("Lightning", __version__, _TESTED, NAMES)

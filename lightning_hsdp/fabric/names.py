"""The private names that the Fabric adapter relies on."""

from lightning.fabric import __version__

from lightning_hsdp.support.versions import check_library

_FABRIC = "lightning.fabric"
NAMES = {
    "lightning.pytorch:LightningModule": "_device_mesh",
    "threading": "_register_atexit _threading_atexits",
    f"{_FABRIC}.strategies:DDPStrategy": "_configure_launcher _launcher _precision _backward_sync_control _set_world_ranks _process_group_backend _get_process_group_backend",
    f"{_FABRIC}.strategies.launchers.multiprocessing": "_MultiProcessingLauncher",
    f"{_FABRIC}.strategies.strategy": "_BackwardSyncControl",
    f"{_FABRIC}.wrappers": "_FabricOptimizer",
    f"{_FABRIC}.wrappers:_FabricModule": "_original_module _strategy _register_backward_hook",
}

check_library("Lightning", __version__, ("2.6",), NAMES)

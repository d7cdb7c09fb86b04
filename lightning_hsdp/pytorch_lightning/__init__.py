"""The strategy, its precision plugin and its callbacks, for scripts that ``import pytorch_lightning``.

Nothing here is loaded until ``pytorch_lightning`` itself is. `importer.py` says where the classes come from.
"""

import importlib
from typing import Any

from lightning_hsdp.pytorch_lightning import importer

_HOMES = {
    "HSDPStrategy": f"{__name__}.strategy",
    "HSDPPrecision": f"{__name__}.trainer.precision",
    "load_from_checkpoint": f"{__name__}.trainer.loading",
    "EMA": f"{__name__}.callbacks",
    "Monitor": f"{__name__}.callbacks",
    **dict.fromkeys(("DiLoCo", "create_device_mesh", "read_checkpoint"), "lightning_hsdp"),
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


# The hook is part of registering the strategy, so it lasts as long as this package.
_lease = importer.import_hook.lease()

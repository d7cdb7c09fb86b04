"""Every private name of torch and torchmetrics that the package uses."""

from lightning_hsdp._torch import names  # It checks them, before any is imported.

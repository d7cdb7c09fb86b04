"""What `strategy.py` needs from Lightning's Trainer.

These files, `strategy.py` and the callbacks also serve ``pytorch_lightning``, so they use only ``from ... import``.
"""

from lightning_hsdp.trainer import names  # It checks Lightning's private names, before any is imported.

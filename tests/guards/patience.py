"""Shorter waits for ranks that a test makes fail."""

from lightning_hsdp import HSDPStrategy, store
from lightning_hsdp.guards import failures, guards


def impatient():
    failures._TOGETHER_WITHIN, store._ANSWERS_WITHIN, guards._SAVE_IN_STEP_WITHIN = 2.0, 2.0, 1.0
    HSDPStrategy.__init__.__kwdefaults__["stuck_exit_delay"] = 2.0

"""Shorter waits for ranks that a test makes fail."""

from lightning_hsdp.guards import failures, guards


def impatient():
    failures._TOGETHER_WITHIN, failures._GRACE, guards._SAVE_IN_STEP_WITHIN = 2.0, 2.0, 1.0

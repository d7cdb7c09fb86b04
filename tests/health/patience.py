"""Shorter waits for ranks that a test makes fail."""

from lightning_hsdp.arguments import parse_arguments
from lightning_hsdp.engine.protocol import gathers
from lightning_hsdp.health import failures, supervisor, watchdog
from lightning_hsdp.mesh import store


def impatient():
    failures._TOGETHER_WITHIN = 2.0
    store._ANSWERS_WITHIN = 2.0
    supervisor._SAVE_IN_STEP_WITHIN = 1.0
    watchdog._STILL_FOR = 1.0
    gathers._EXPLAIN_AFTER = 1.0
    failures._LATE_WITHIN = 4.0
    parse_arguments.__kwdefaults__["stuck_exit_delay"] = 2.0

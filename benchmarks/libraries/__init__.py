"""Libraries that are built on Lightning, under DDP and with one line changed."""

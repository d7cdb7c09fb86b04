"""FSDP2's private state."""

"""Saving and loading. docs/checkpoints.md describes the formats and the commit protocol."""

"""Turning a plain module into a sharded one."""

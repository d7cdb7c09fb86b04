"""The `lightning-hsdp` command, one file a subcommand."""

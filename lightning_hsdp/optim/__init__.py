"""Running the user's own optimizer, unchanged, on sharded parameters. `runner.py` ties the files together."""

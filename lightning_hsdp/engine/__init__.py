"""Running a sharded module. Adapters use `model.py`, `step.py` and `precision.py`."""

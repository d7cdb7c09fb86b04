"""Estimating a run's memory and traffic before launching it, without allocating its weights."""

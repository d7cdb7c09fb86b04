"""Giving a model its first values, which on the meta device it does not have."""

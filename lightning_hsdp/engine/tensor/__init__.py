"""Keeping the ranks of a tensor group on one computation."""

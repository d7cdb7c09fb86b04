"""The ranks, their groups, and where each part of a tensor lies."""

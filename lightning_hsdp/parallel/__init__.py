"""Splitting a layer, and its activations, between the ranks that share a batch."""

"""What keeps a disagreement, a failure or a signal on one rank from hanging the others."""

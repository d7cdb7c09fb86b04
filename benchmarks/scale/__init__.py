"""What grows with the ranks and the tensors. `python -m benchmarks.scale [PART...]`"""

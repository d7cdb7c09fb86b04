"""All traffic between replicas. `link.py` has what every run sends, and each mode says how gradients cross."""

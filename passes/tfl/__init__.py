"""Passes on the model itself: folding, inlining, support rules and partitioning."""

"""Passes on graphs of package ops: rewrites, layouts, tiling and kernel selection."""

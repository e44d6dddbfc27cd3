"""Users' samples and labels, read in one way for `run`, `verify`, `evaluate` and `optimize`."""

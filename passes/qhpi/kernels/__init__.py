"""Choosing layouts for whole ops, then kernels for tiles, with the copies that those need."""

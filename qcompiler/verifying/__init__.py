"""Holding a compiled model against LiteRT's reference kernels, tensor by tensor."""

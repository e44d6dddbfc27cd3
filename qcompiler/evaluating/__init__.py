"""Choosing a quantization on real data, and holding a model to budgets."""

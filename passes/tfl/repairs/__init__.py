"""Repairs: rewrites of a model into one that the runtime takes whole. See `docs/optimizing.md`."""

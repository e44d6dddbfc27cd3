"""Fitting a target's figures to measured latencies."""

"""Passes on programs: placing, scheduling, validating and emitting."""

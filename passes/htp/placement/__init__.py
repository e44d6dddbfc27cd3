"""Gives every tile an address, with the loads, spills, fills and waits that this takes."""

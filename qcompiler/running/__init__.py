"""A compiled model: loading it, running it, and its summary. Nothing here needs xDSL."""

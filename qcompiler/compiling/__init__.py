"""From a model and its options to a context: one compile, a cached one, or a sweep."""

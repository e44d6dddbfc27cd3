"""A `qhpi.graph` as plain objects, which passes search on and packages hold as handles."""

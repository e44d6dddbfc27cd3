"""`optimize`: applies repairs, keeps those that help, and proves the result in LiteRT."""

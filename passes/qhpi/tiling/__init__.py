"""Central tiling, through the packages' callbacks: shapes, then tiles, then their order."""

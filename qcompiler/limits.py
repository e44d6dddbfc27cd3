"""What qcompiler refuses to attempt. Each limit is far above the needs of real models."""

MAX_FILE_BYTES = 64 << 30
MAX_BUNDLE_FILES = 1_024
MAX_BUNDLE_DEPTH = 4
MAX_BUNDLE_INDEX_BYTES = 1 << 20
"""Of a bundle's header, or of its zip directory."""
MAX_SUBGRAPHS = 4_096
MAX_NODES = 50_000
"""In all subgraphs together."""
MAX_TENSORS = 200_000
"""In all subgraphs together."""
MAX_COMPOSITE_DEPTH = 32
"""Composites within composites. Those that lie deeper are left to the CPU."""
MAX_RANK = 8
MAX_TENSOR_BYTES = 2 << 30
MAX_TILES = 200_000
"""In one partition."""
MAX_CONCATENATED = 32_768
"""The tensors that one is made of, through concatenations of concatenations."""

MAX_DESCRIPTION_BYTES = 128 << 20
"""Names, shapes, scales and options, counted at each use, as a file may point at one many times."""
MAX_EXPANDED_BYTES = 512 << 20
"""Sparse constants, once they are dense; and a compressed model in a zip archive."""
MAX_FOLDED_BYTES = 256 << 20
"""What nodes compute from constants alone, beyond FOLDED_GROWTH times the constants themselves."""
FOLDED_GROWTH = 16
MAX_PROBE_SECONDS = 10
"""The CPU time for which LiteRT may run a model, to show shapes that it cannot work out."""

MAX_COPIED_BYTES = 256 << 20
"""Of weights that a context copies out of a model's file. More stay mapped."""
MAX_AREA_BYTES = 16 << 30
"""Of each area of DDR."""
MAX_BLOCKS = 1 << 26
"""In all of a program's block tables together."""

MAX_LIST_FILE_BYTES = 256 << 20
"""Of a list of samples, labels, classes or measurements, of budgets and of a baseline."""
MAX_PICTURE_SIDE = 16_384
MAX_TARGET_FILE_BYTES = 1 << 20
MAX_TCM_BYTES = 4 << 30
MAX_HVX_THREADS = 256

"""The machine, whose rates price the `Work` that cost functions count."""

from typing import NamedTuple


class Machine(NamedTuple):
    """Sizes, features and rates. A rate is per core cycle, and for one thread of its unit.

    Blobs store the figures by position, so a new one goes last and has a default.
    """

    tcm_bytes: int
    hvx_threads: int
    has_hmx: bool
    has_fp16: bool
    has_int16_weights: bool
    clock_ghz: float

    hmx_int8_macs: float
    """Multiply-accumulates of 8-bit activations, padding included."""
    hmx_int16_macs: float
    """The same for 16-bit activations and 8-bit weights."""
    hmx_fp16_macs: float
    hmx_output_bytes: float
    """Bytes of results that HMX scales and stores."""

    hvx_macs: float
    """8-bit multiply-accumulates. Wider ones count as one for each byte of an activation."""
    hvx_arithmetic_bytes: float
    """Bytes through one step of integer arithmetic, comparison or table look-up."""
    hvx_copy_bytes: float
    """Bytes moved in whole runs, as in a change of layout."""
    hvx_shuffle_runs: float
    """Runs shorter than a vector that are moved one by one, once for each byte of an element."""
    hvx_function_elements: float
    """Elements through one interpolated look-up, as for a function of 16-bit values."""
    scalar_operations: float

    ddr_bytes: float
    dma_start_cycles: float
    dma_row_cycles: float
    """The charge for each contiguous run of a strided transfer."""
    launch_cycles: float
    """What every kernel launch costs beyond its work."""
    sync_cycles: float
    """From a task's end until one that waits for it can start. Other tasks may run meanwhile."""
    graph_cycles: float
    """What every inference of a graph costs beyond its schedule."""
    call_us: float
    """The host's call into the NPU, for each partition."""

    hvx_float_bytes: float = 32.0
    """As `hvx_arithmetic_bytes`, for floats."""
    hvx_permute_bytes: float = 32.0
    """Bytes through one stage of a network of vector shuffles, as in a transpose."""
    hmx_input_bytes: float = 2048.0
    """Bytes of activations and weights that HMX reads from TCM, while it multiplies."""

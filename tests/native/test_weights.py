import numpy as np
import pytest

from qcompiler.runtime.native.weights import converted


@pytest.mark.parametrize("odd", [0.0, 65519.9, 65520.0, -np.inf, np.nan])
def test_weights_round_to_the_bits_that_numpy_gives(odd):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    values = np.concatenate([halves, ties, -np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values[-1000] = odd
    for given in (values, values[:5], values[: 48 * 50].reshape(48, 50).T, values[7].reshape(())):
        with np.errstate(over="ignore"):
            expected = np.asarray(given).astype(np.float16)
        assert converted(np.asarray(given), np.dtype("f2")).tobytes() == expected.tobytes()

"""Whatever changes what a package does must change its part of the cache's key."""

from qcompiler.compiling.fingerprint import fingerprint


def test_a_notebooks_globals_count():
    def kernel(gain):
        cells = {}
        exec(f"GAIN = {gain}\ndef scale(x): return x * GAIN\nkernel = lambda x: scale(x)", cells)
        return cells["kernel"]

    assert fingerprint(kernel(1)) == fingerprint(kernel(1)) != fingerprint(kernel(2))


def test_a_callable_objects_fields_count():
    class Scale:
        def __init__(self, gain):
            self.gain = gain

        def __call__(self, x):
            return x * self.gain

    assert fingerprint(Scale(1)) == fingerprint(Scale(1)) != fingerprint(Scale(2))

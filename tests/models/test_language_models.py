"""The exporter's own decoders, in each of its quantizations."""

import pytest

import qcompiler as qc
from qcompiler.verifying.verify import verify_context
from tests.support.shared import export_path, needs_shared

pytestmark = [needs_shared, pytest.mark.full]


def compiled(kind):
    path = export_path(f"smollm2_2l_{kind}")
    return path, qc.compile(path, runtime="qnn", target="sm8750", strict=True)


@pytest.mark.parametrize("kind", ["fp32", "w4a16", "w8a16", "wo4", "dyn8", "dyn4b32"])
def test_both_signatures_are_wholly_delegated_and_right(kind):
    path, context = compiled(kind)
    for key in ("prefill_32", "decode"):
        assert not context.signature_summary(key).widened
        result = verify_context(context, path, signature=key)
        assert result.ok, str(result)


def test_four_bits_cost_half_of_eight():
    narrow, wide = (compiled(kind)[1].signature_summary("decode") for kind in ("w4a16", "w8a16"))
    assert narrow.ddr_read_bytes <= 0.6 * wide.ddr_read_bytes


def test_a_weight_only_blob_is_about_the_size_of_its_file():
    path, context = compiled("wo4")
    assert len(context.to_bytes()) <= 1.3 * path.stat().st_size

import runpy
from itertools import islice

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import qcompiler as qc
from tests.support.bundles import CACHE_LENGTH, MODEL, decoder, litertlm
from tests.support.shared import ROOT, export_path

generate = runpy.run_path(str(ROOT / "examples" / "generate_text.py"))["generate"]


def litert_tokens(model, prompt, count):
    """Decode token by token, with no prefill and with the cache passed by hand."""
    decode = Interpreter(model_content=model).get_signature_runner("decode")
    inputs = {k: np.zeros(d["shape"], d["dtype"]) for k, d in decode.get_input_details().items()}
    tokens = list(prompt)
    for position in range(len(prompt) + count - 1):
        inputs["tokens"][:], inputs["input_pos"][:] = tokens[position], position
        inputs["mask"][..., : position + 1], inputs["mask"][..., position + 1 :] = 0, -np.inf
        outputs = decode(**inputs)
        tokens += [int(outputs.pop("logits").argmax())] * (position == len(tokens) - 1)
        inputs |= {name: array for name, array in outputs.items() if name in inputs}
    return tokens[len(prompt) :]


def loaded(bundle, folder):
    qc.compile(bundle, runtime="qnn", target="sm8750", strict=True).save(folder / "model.qctx")
    return qc.load(folder / "model.qctx")


def test_a_small_decoder_gives_literts_tokens_until_its_cache_is_full(tmp_path):
    context = loaded(litertlm((MODEL, None, model := decoder())), tmp_path)
    for prompt in ([5], [3, 1, 4, 1, 5, 9, 2], [*range(CACHE_LENGTH)]):
        expected = litert_tokens(model, prompt, CACHE_LENGTH + 1 - len(prompt))
        assert list(generate(context, prompt)) == expected
        assert len(set(expected)) > 1 or len(expected) == 1


@pytest.mark.full
def test_the_exporters_bundle_gives_literts_tokens(tmp_path):
    bundle = export_path("smollm2_2l_fp32.litertlm")
    model = bytes(qc.read_bundle(bundle)["tf_lite_prefill_decode"].read())
    context = loaded(bundle, tmp_path)
    for prompt in ([504, 3575, 282, 4649, 314], [*range(1000, 1040)]):
        assert list(islice(generate(context, prompt), 16)) == litert_tokens(model, prompt, 16)

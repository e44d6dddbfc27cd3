"""Generates text from a `.litertlm` bundle, through a blob, and says how fast a phone would.

    pip install "tokenizers>=1"
    python examples/generate_text.py model.litertlm "The capital of France is"

It takes the bundles of LiteRT Torch's exporter: one model with a prefill and a decode signature,
and a Hugging Face tokenizer. The prompt goes in as it is, with no chat template.
"""

import argparse
import tempfile
import zlib
from itertools import islice
from pathlib import Path

import numpy as np

import qcompiler as qc


def generate(context, prompt):
    """Yield the greedy tokens that follow `prompt`, until the KV cache is full."""
    context.keep()  # The cache stays in the context, from call to call and for both signatures.
    prefill = next(key for key in context.signatures if key.startswith("prefill"))
    chunk, length = _specs(context, prefill)["mask"].shape[-2:]
    if not 0 < len(prompt) <= length:
        raise qc.InputError(f"the prompt has {len(prompt)} tokens: give 1 to {length}")
    tokens, done = list(prompt), 0
    # A prefill only fills the cache, so the prompt's last token is left to a decode.
    while done < len(prompt) - 1 and done + chunk <= length:
        part = tokens[done:-1][:chunk]
        _call(context, prefill, part, done)
        done += len(part)
    logits = [spec.name for spec in context.signature_outputs("decode")].index("logits")
    for position in range(done, length):
        outputs = _call(context, "decode", [tokens[position]], position)
        if position == len(tokens) - 1:
            tokens.append(int(outputs[logits].argmax()))
            yield tokens[-1]


def _call(context, signature, tokens, start):
    """Padding fills rows of the cache that stay masked until real tokens replace them."""
    count, length = (mask := _specs(context, signature)["mask"]).shape[-2:]
    positions = np.arange(start, start + count, dtype=np.int32)
    is_future = np.arange(length) > positions[:, None]
    inputs = {
        "tokens": np.int32([tokens + [0] * (count - len(tokens))]),
        "input_pos": positions,
        "mask": np.where(is_future, -1e4, 0).astype(mask.dtype).reshape(mask.shape),
    }
    return context.run(inputs, signature=signature)


def _specs(context, signature):
    return {spec.name: spec for spec in context.signature_inputs(signature)}


def tokenizer_of(bundle):
    from tokenizers import Tokenizer

    if (packed := qc.read_bundle(bundle).get("hf_tokenizer")) is None:
        raise qc.InputError(f"{bundle} has no Hugging Face tokenizer")
    text = zlib.decompress(packed.read()[8:]).decode()  # Its size comes first.
    return Tokenizer.from_str(text).compile()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate")
    parser.add_argument("--target", default="sm8750")
    arguments = parser.parse_args()
    tokenizer = tokenizer_of(arguments.bundle)
    with tempfile.TemporaryDirectory() as folder:
        blob = Path(folder, "model.qctx")
        qc.compile(arguments.bundle, runtime="qnn", target=arguments.target).save(blob)
        context = qc.load(blob)
        print(context.summary, end="\n\n")
        prompt = tokenizer.encode(arguments.prompt).ids
        print(tokenizer.decode([*prompt, *islice(generate(context, prompt), arguments.tokens)]))


if __name__ == "__main__":
    try:
        main()
    except qc.Error as error:
        raise SystemExit(error) from None

"""Optimize a model, compile it, run it from a saved blob, and hold the result against LiteRT.

python examples/demo.py [MODEL.tflite]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import qcompiler as qc

HERE = Path(__file__).parent
EXAMPLE = HERE / "shapes_int4.tflite"
SHAPES = ["circle", "square", "triangle", "cross", "ring"]


def name_the_shapes(context: qc.Context) -> None:
    scale, zero_point = context.outputs[0].quantization or (1, 0)
    for shape in SHAPES:
        (scores,) = context.run([np.load(HERE / "inputs" / f"{shape}.npy")])
        probability = (int(scores.max()) - zero_point) * scale
        print(f"inputs/{shape}.npy is a {SHAPES[scores.argmax()]} ({probability:.1%})")
    print()


def main(model: Path) -> bool:
    print(result := qc.optimize(model), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        result.save(optimized := Path(folder, "optimized.tflite"))
        qc.compile(optimized).save(blob := Path(folder, "model.qctx"))
        context = qc.load(blob)
        print(context.summary, end="\n\n")
        if model == EXAMPLE:
            name_the_shapes(context)
    verification = qc.verify(result.model)
    print(verification)
    return verification.ok


if __name__ == "__main__":
    try:
        sys.exit(not main(Path(sys.argv[1]) if sys.argv[1:] else EXAMPLE))
    except qc.Error as error:
        sys.exit(f"error: {error}")

"""Prints qcompiler's speed beside its peers', as the Markdown tables of docs/performance.md."""

import argparse
import sys
import tempfile
from pathlib import Path

import run_time
from measure import host

THE_SET = [
    *("mlperf_tiny_vww_int8", "mobilenet_v2_224_int8", "resnet50_int8"),
    *("inception_v3_int8", "densenet121_int8", "quicksrnet_medium_int8"),
]
FLOATS_AND_ATTENTION = ["vit_b_16_int8", "resnet50_float32", "mobilenet_v2_float32"]
TABLES = ["run", "floats", "load"]


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="where the .tflite files are")
    parser.add_argument("--models", nargs="+", default=THE_SET, help="file names, less .tflite")
    parser.add_argument("--tables", nargs="+", default=TABLES, choices=TABLES)
    return parser.parse_args()


def main():
    arguments = parse()
    files = {path.stem: path for folder in arguments.folders for path in folder.glob("*.tflite")}

    def find(names):
        for name in (name for name in names if name not in files):
            print(f"{name}.tflite is in none of the folders, and is left out", file=sys.stderr)
        return [files[name] for name in names if name in files]

    print(f"Host: {host()}\n")
    with tempfile.TemporaryDirectory() as folder:
        scratch, the_set = Path(folder), find(arguments.models)
        tables = {
            "run": (run_time.integer_models, the_set),
            "floats": (run_time.other_models, find(FLOATS_AND_ATTENTION)),
            "load": (run_time.loading, the_set, scratch),
        }
        for name in arguments.tables:
            show, *details = tables[name]
            if [] not in details:
                show(*details)


if __name__ == "__main__":
    main()

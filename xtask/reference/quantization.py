"""Compares calibrated export with llama-quantize, with and without an importance matrix.

Each file's loss is its mean KL divergence from the original, both run by hotset, on a text that
none was calibrated on."""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from check import TEXT, Checker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--hotset", type=Path, required=True)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its folder of programs")
    parser.add_argument("--imatrix-text", type=Path, required=True)
    parser.add_argument("--head-dtype", default="f16")
    arguments = parser.parse_args()
    checker, head = Checker(arguments.hotset, None), arguments.head_dtype

    def run(program: Path, line: str) -> None:
        subprocess.run([str(program), *line.split()], check=True, capture_output=True)

    with tempfile.TemporaryDirectory() as folder:
        original, matrix = f"{folder}/original.gguf", f"{folder}/imatrix.gguf"
        run(arguments.hotset, f"export {arguments.model} -o {original}")
        text = f"-f {arguments.imatrix_text} --chunks 32"
        run(arguments.llama_cpp / "llama-imatrix", f"-m {original} {text} --no-ppl -o {matrix}")
        types = f"--pure --output-tensor-type {head} --token-embedding-type {head}"
        for name, options in ("plain", types), ("imatrix", f"--imatrix {matrix} {types}"):
            files = f"{original} {folder}/{name}.gguf"
            run(arguments.llama_cpp / "llama-quantize", f"{options} {files} q4_0")
        start, types = time.monotonic(), f"--dtype q4_0 --head-dtype {head} --calibrate"
        run(arguments.hotset, f"export {original} {types} -o {folder}/calibrated.gguf")
        print(f"calibration took {time.monotonic() - start:.0f} s")

        ids = [int(word) for word in checker.run("tokenize", original, stdin=TEXT).stdout.split()]
        expected = checker.logits(Path(original), ids, []).log_softmax(-1)
        for name in "plain", "imatrix", "calibrated":
            found = checker.logits(Path(folder, f"{name}.gguf"), ids, []).log_softmax(-1)
            print(f"{name:<12}{torch.sum(expected.exp() * (expected - found)) / len(ids):.4f}")


if __name__ == "__main__":
    main()

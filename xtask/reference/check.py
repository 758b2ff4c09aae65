"""Compares hotset's token ids and logits with those of transformers."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import tiny
import torch
import transformers
from compare import accuracy, round_layers
from huggingface_hub import snapshot_download

ROOT = Path(__file__).resolve().parents[2]
TEXT = (ROOT / "crates/hotset-cli/src/commands/check.txt").read_text()
EXPECTATIONS = ROOT / "crates/hotset/tests/families"
REAL = ["EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
AWKWARD = [
    "",
    " ",
    "  leading and trailing  \n\n\t",
    "cafe\u0301 naïve 東京 🙂🦀 مرحبا \u200b\u00a0",
    "I'll've 1234567.89 DON'T\r\nx<|endoftext|>y" + " " * 30 + "z",
]
# Longer than every window of the tiny models, and than a page of the KV cache.
TINY_IDS = [(at * at * 31 + at * 7 + 1) % tiny.COMMON["vocab_size"] for at in range(200)]


class Checker:
    def __init__(self, hotset: Path, isa: str | None) -> None:
        self.hotset = hotset
        self.isa = ["--isa", isa] if isa else []
        self.failures = 0

    def report(self, what: str, passed: bool, detail: object = "") -> None:
        self.failures += not passed
        print(f"{'ok  ' if passed else 'FAIL'} {what:<60} {detail}", flush=True)

    def run(self, *arguments: object, stdin: str = "") -> subprocess.CompletedProcess[bytes]:
        command = [str(self.hotset), *map(str, arguments)]
        return subprocess.run(command, input=stdin.encode(), capture_output=True, check=False)

    def logits(self, model: Path, ids: list[int], options: list[str]) -> torch.Tensor:
        program = self.hotset.parent / "examples" / "logits"
        command = [str(program), str(model), *map(str, ids), *options, *self.isa]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        return torch.frombuffer(bytearray(output), dtype=torch.float32).reshape(len(ids), -1)

    def model(self, name: str, folder: Path, ids: list[int], gguf: Path) -> torch.Tensor:
        """Checks every dtype, and returns the reference's logits at the model's own precision."""
        plain = reference_logits(folder, ids, None)
        own = self.logits(folder, ids, [])
        result = accuracy(plain, own, ids)
        self.report(name, result.passes(blocks=False), result)
        for dtype in ["q8_0", "q4_0"]:
            found = self.logits(folder, ids, ["--dtype", dtype, "--head-dtype", "f32"])
            result = accuracy(reference_logits(folder, ids, dtype), found, ids)
            self.report(f"{name} in {dtype}", result.passes(blocks=True), result)

        exported = self.run("export", folder, "-o", gguf)
        if exported.returncode == 0:
            self.report(f"{name} through GGUF", torch.equal(own, self.logits(gguf, ids, [])))
        else:
            refusal = exported.stderr.decode().strip()
            self.report(f"{name} is refused by export", "GGUF" in refusal, refusal)
        return plain

    def real(self, name: str, gguf: Path) -> None:
        wanted = ["*.json", "*.jinja", "model*.safetensors"]
        folder = Path(name)
        if not folder.is_dir():
            folder = Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*"))
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self.model(name, folder, tokenizer(TEXT).input_ids, gguf)
        for model in filter(Path.exists, [folder, gguf]):
            found = [self.run("tokenize", model, "-f", "-", stdin=t) for t in [TEXT, *AWKWARD]]
            ids = [[int(word) for word in result.stdout.split()] for result in found]
            expected = [tokenizer(text).input_ids for text in [TEXT, *AWKWARD]]
            self.report(f"{name} token ids{model.suffix}", ids == expected)

    def file(self, path: Path) -> None:
        """Checks the weights of a GGUF file, which transformers reads into f32."""
        ids = [int(word) for word in self.run("tokenize", path, stdin=TEXT).stdout.split()]
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = load(path.parent, gguf_file=path.name, dtype=torch.float32)
        ids = ids[: model.config.max_position_embeddings]
        with torch.no_grad():
            result = accuracy(model(torch.tensor([ids])).logits[0], self.logits(path, ids, []), ids)
        self.report(path.name, result.passes(blocks=True), result)

    def random(self, name: str, folder: Path, store: bool) -> None:
        tensors = tiny.build(name, folder)
        logits = self.model(f"{name} (random)", folder, TINY_IDS, folder / "model.gguf")
        if store:
            logprobs = logits.log_softmax(-1)[torch.arange(len(TINY_IDS) - 1), TINY_IDS[1:]]
            expectation = {
                "config": json.loads((folder / "config.json").read_text()),
                "tensors": tensors,
                "logprobs": [round(value, 4) for value in logprobs.tolist()],
            }
            text = json.dumps(expectation, separators=(",", ":"))
            (EXPECTATIONS / f"{name}.json").write_text(text + "\n")

    def fp8(self, name: str, folder: Path) -> None:
        """On a CPU, transformers scales FP8 weights into f32 as it loads them."""
        tiny.build_fp8(name, folder)
        self.model(f"{name} (random)", folder, TINY_IDS, folder / "model.gguf")


def reference_logits(folder: Path, ids: list[int], dtype: str | None) -> torch.Tensor:
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(folder, dtype=torch.float32, attn_implementation="eager")
    if dtype:
        round_layers(model, dtype)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="hub ids, folders, GGUF files, tiny or its cases")
    parser.add_argument("--hotset", type=Path, required=True)
    parser.add_argument("--isa")
    parser.add_argument("--store", action="store_true", help="rewrite the tests' expectations")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    checker = Checker(args.hotset, args.isa)
    for asked in args.models or ["tiny", *REAL]:
        for name in [*tiny.CASES, *tiny.FP8] if asked == "tiny" else [asked]:
            with tempfile.TemporaryDirectory() as scratch:
                if name in tiny.CASES:
                    checker.random(name, Path(scratch), args.store)
                elif name in tiny.FP8:
                    checker.fp8(name, Path(scratch))
                elif name.endswith(".gguf"):
                    checker.file(Path(name))
                else:
                    checker.real(name, Path(scratch) / "model.gguf")
    print(f"{checker.failures} failures")
    return int(checker.failures > 0)


if __name__ == "__main__":
    sys.exit(main())

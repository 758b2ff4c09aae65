"""Runs a small multiple-choice task in lm-evaluation-harness, through the server and through
transformers, and compares the two."""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
from servers import serving

CAPITALS = {
    "France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi",
    "Norway": "Oslo", "Egypt": "Cairo", "Canada": "Ottawa", "Mongolia": "Ulaanbaatar",
    "Argentina": "Buenos Aires", "Slovenia": "Ljubljana", "Malaysia": "Kuala Lumpur",
    "Ghana": "Accra", "Nepal": "Kathmandu", "Uruguay": "Montevideo", "Latvia": "Riga",
}  # fmt: skip


def tasks(folder: str) -> list[dict[str, Any]]:
    cities, data = list(CAPITALS.values()) * 2, Path(folder, "capitals.jsonl")
    rows = [
        {"country": country, "cities": cities[at : at + 4]} for at, country in enumerate(CAPITALS)
    ]
    data.write_text("\n".join(map(json.dumps, rows)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": folder},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
    }
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "cities", "doc_to_target": 0}
    writing = {
        "output_type": "generate_until",
        "doc_to_target": " {{cities[0]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8, "do_sample": False},
    }
    return [shared | choosing | {"task": "choosing"}, shared | writing | {"task": "writing"}]


def evaluate(kind: str, **arguments: object) -> tuple[float, list[Any], list[str]]:
    """The accuracy, each choice's log-likelihood with whether it is greedy, and the texts."""
    with tempfile.TemporaryDirectory() as folder:
        done = lm_eval.simple_evaluate(
            kind, arguments, tasks(folder), device="cpu", bootstrap_iters=0
        )
    choices, texts = (
        [reply for sample in done["samples"][task] for reply in sample["filtered_resps"]]
        for task in ("choosing", "writing")
    )
    return done["results"]["choosing"]["acc,none"], choices, texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    expected = evaluate("hf", pretrained=model, dtype="float32")
    with serving([os.environ["HOTSET"], "serve", model]) as (port, _):
        url = f"http://127.0.0.1:{port}/v1/completions"
        found = evaluate("local-completions", model=model, base_url=url)
    pairs = list(zip(found[1], expected[1], strict=True))
    gap = max(abs(own[0] - other[0]) for own, other in pairs)
    greedy = sum(own[1] == other[1] for own, other in pairs)
    texts = sum(own == other for own, other in zip(found[2], expected[2], strict=True))
    print(f"accuracy {found[0]} through the server, and {expected[0]} through transformers")
    print(f"log-likelihoods within {gap:.4f}; {greedy} of {len(pairs)} greedy flags agree")
    print(f"{texts} of {len(found[2])} generated texts agree")
    if found[0] != expected[0]:
        raise SystemExit("failed")


if __name__ == "__main__":
    main()

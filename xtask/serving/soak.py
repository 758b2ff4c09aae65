"""Many clients, with disconnects and bad requests: every answer must equal the one that it gets
alone, and the server's memory must stay flat. Linux only."""

import argparse
import json
import os
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from servers import events, post, serving

WORDS = "the a river stone King said went old 1887 naïve 🦀 , . \n".split(" ")
SCHEMA = {"type": "array", "items": {"type": "integer"}, "maxItems": 4}
BAD = [
    b"{",
    b"\xff",
    {"prompt": 5},
    {"prompt": [1 << 30]},
    {"prompt": "a", "regex": "("},
    {"prompt": " a" * 200_000},
]


def request(seed: int) -> dict[str, Any]:
    draw = random.Random(seed)
    shared = random.Random(seed % 5).choices(WORDS, k=draw.choice([0, 0, 40, 400]))
    extras: list[dict[str, Any]] = [
        {},
        {"stop": ["the", "\n"]},
        {"n": 3},
        {"top_k": 0, "top_p": 0.9},
        {"logprobs": 2},
        {"logprobs": 1, "echo": True},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    ]
    prompt = " ".join(shared + draw.choices(WORDS, k=draw.randint(1, 30)))
    basics = {"prompt": prompt, "max_tokens": draw.randint(1, 150), "seed": seed}
    return basics | {"temperature": draw.choice([0, 0.8])} | draw.choice(extras)


def answer(port: int, body: dict[str, Any], stream: bool) -> dict[int, Any]:
    response = post(port, body | {"stream": stream}).getresponse()
    if response.status != 200:
        raise SystemExit(f"{response.status}: {response.read()!r}")
    choices: dict[int, Any] = {}
    for event in events(response) if stream else [json.load(response)]:
        for part in event["choices"]:
            text, logprobs, _ = choices.get(part["index"], ("", [], None))
            more = (part["logprobs"] or {}).get("token_logprobs", [])
            choices[part["index"]] = (text + part["text"], logprobs + more, part["finish_reason"])
    return choices


def client(port: int, seed: int, expected: list[dict[int, Any]], end: float) -> Counter[str]:
    draw, counts = random.Random(-seed), Counter[str]()
    while time.monotonic() < end:
        index, luck, stream = draw.randrange(len(expected)), draw.random(), draw.random() < 0.5
        if luck < 0.1:
            refused = post(port, draw.choice(BAD)).getresponse().status == 400
            counts["refused" if refused else "wrong"] += 1
        elif luck < 0.3:
            connection = post(port, request(index) | {"stream": stream})
            time.sleep(draw.random() / 10)
            connection.close()
            counts["abandoned"] += 1
        else:
            same = answer(port, request(index), stream) == expected[index]
            counts["equal" if same else "wrong"] += 1
    return counts


def resident_mib(process: int) -> int:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]) >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="pythia-14m")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=int, default=300)
    arguments = parser.parse_args()
    with serving([os.environ["HOTSET"], "serve", arguments.model]) as (port, process):
        expected = [answer(port, request(seed), False) for seed in range(200)]
        end, memory = time.monotonic() + arguments.seconds, []
        with ThreadPoolExecutor(arguments.clients) as pool:
            clients = [
                pool.submit(client, port, seed, expected, end) for seed in range(arguments.clients)
            ]
            while time.monotonic() < end:
                memory.append(resident_mib(process))
                time.sleep(0.25)
        counts = sum((one.result() for one in clients), Counter[str]())
    fifth = len(memory) // 5
    levels = [median(memory[start : start + fifth]) for start in range(0, 5 * fifth, fifth)]
    print(dict(counts), "median MiB in each fifth of the time:", levels)
    if counts["wrong"] or levels[-1] > 1.1 * levels[1]:
        raise SystemExit("failed")


if __name__ == "__main__":
    main()

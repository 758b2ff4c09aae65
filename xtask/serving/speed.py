"""Times whole calls through Rust, Python and the server against the engine's own decoding, and
the server under 16 clients against llama-server. Greedy, 256 tokens, no speculation."""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import hotset
from servers import events, post, serving

HOTSET, TOKENS, CLIENTS = os.environ["HOTSET"], 256, 16


def rate(work: Callable[[], int]) -> float:
    # llama-server's threads spin for a while after their work.
    time.sleep(0.05)
    start = time.perf_counter()
    return work() / (time.perf_counter() - start)


def ask(port: int, prompt: str) -> int:
    body = {
        "prompt": prompt,
        "max_tokens": TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "speculate": False,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    *_, last = events(post(port, body).getresponse())
    return int(last["usage"]["completion_tokens"])


def report(name: str, rates: list[float], base: list[float]) -> None:
    ratios = sorted(own / other for own, other in zip(rates, base, strict=True))
    spread = f"{ratios[len(ratios) // 4]:.2f}-{ratios[len(ratios) * 3 // 4]:.2f}"
    print(f"  {name:<14}{median(rates):>8.0f} tok/s  {median(ratios):.2f} (quartiles {spread})")


def single_streams(file: str, port: int, rounds: int) -> None:
    model, rows = hotset.Model(file), []

    def through_python() -> int:
        list(model.stream("Once", TOKENS, temperature=0, ignore_eos=True, speculate=False))
        return TOKENS

    command = [str(Path(HOTSET).parent / "examples/stream"), file]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as rust:
        assert rust.stdin and rust.stdout
        for _ in range(rounds + 1):
            print("Once", file=rust.stdin, flush=True)
            row = [float(word) for word in rust.stdout.readline().split()]
            # As for the engine, an untimed call first brings this process's weights into the cache.
            for call in through_python, lambda: ask(port, "Once"):
                call()
                start = time.perf_counter()
                row.append(call() / (time.perf_counter() - start))
            rows.append(row)
    columns = [list(column) for column in zip(*rows[1:], strict=True)]
    for name, rates in zip(["engine", "Rust", "Python", "server"], columns, strict=True):
        report(name, rates, columns[0])


def many_clients(file: str, port: int, rounds: int) -> None:
    def load(port: int) -> float:
        prompts = [f"Story number {client} begins" for client in range(CLIENTS)]
        with ThreadPoolExecutor(CLIENTS) as pool:
            return rate(lambda: sum(pool.map(ask, [port] * CLIENTS, prompts)))

    threads = str(len(os.sched_getaffinity(0)))
    peer = [
        os.environ["LLAMA_SERVER"],
        "-m",
        file,
        "-t",
        threads,
        "-np",
        str(CLIENTS),
        "-c",
        "8192",
    ]
    with serving([*peer, "-fa", "on"]) as (fused, _), serving([*peer, "-fa", "off"]) as (plain, _):
        best = max(fused, plain, key=load)
        pairs = [(load(port), load(best)) for _ in range(rounds)]
    own, other = ([pair[side] for pair in pairs] for side in range(2))
    report(f"{CLIENTS} clients", own, other)
    report("llama-server", other, other)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["pythia-14m", "SmolLM2-135M-Instruct"])
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            file, types = f"{folder}/model.gguf", ["--dtype", "q8_0", "--head-dtype", "q8_0"]
            subprocess.run(
                [HOTSET, "export", name, *types, "-o", file], check=True, capture_output=True
            )
            print(name, "q8_0")
            with serving([HOTSET, "serve", file]) as (port, _):
                single_streams(file, port, arguments.rounds)
                many_clients(file, port, max(3, arguments.rounds // 5))


if __name__ == "__main__":
    main()

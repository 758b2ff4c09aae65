"""Starts `hotset serve` on loopback. `cargo xtask test` names the program in HOTSET."""

import json
import os
import subprocess
from contextlib import ExitStack

import openai
import pytest


class Server:
    def __init__(self, process):
        self.process = process
        self.url = json.loads(process.stdout.readline())["url"]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def serve():
    with ExitStack() as stack:

        def start(*arguments):
            command = [os.environ["HOTSET"], "serve", "--json", "--port", "0", *arguments]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            return Server(process)

        yield start

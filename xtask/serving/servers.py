"""Starting a server on loopback, and a small client for it."""

import http.client
import json
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def serving(command: list[str]) -> Iterator[tuple[int, int]]:
    """Gives the port and the process id, once the server is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    raise SystemExit(f"this failed: {' '.join(command)}")
                time.sleep(0.1)
            yield port, process.pid
        finally:
            process.terminate()


def is_healthy(port: int) -> bool:
    with suppress(OSError):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def post(port: int, body: object, path: str = "/v1/completions") -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", path, data, {"Content-Type": "application/json"})
    return connection


def events(response: http.client.HTTPResponse) -> Iterator[Any]:
    return (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))

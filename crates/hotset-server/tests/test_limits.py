"""Who may use the server, its bounds, and its end."""

import http.client
import json
import os
import re
import socket
import subprocess
import time

import pytest

SHORT = {"prompt": "a", "max_tokens": 1}
# Minutes of work, so it is surely still running when it is looked at.
ENDLESS = {"prompt": "a", "max_tokens": 8000, "n": 4, "ignore_eos": True, "temperature": 1}


@pytest.fixture(scope="module")
def server(serve):
    return serve("SmolLM2-135M-Instruct", "--max-queue", "4")


def send(server, body=None, path="/v1/completions", **headers):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("POST" if body else "GET", path, data, headers)
    return connection


def status(*arguments, **headers):
    response = send(*arguments, **headers).getresponse()
    body = response.read()
    assert response.status == 200 or json.loads(body)["error"]["message"]
    return response.status


def await_running(server, count):
    for _ in range(600):
        metrics = send(server, path="/metrics").getresponse().read().decode()
        if re.search(rf"^hotset_sequences_running {count}$", metrics, re.MULTILINE):
            return
        time.sleep(0.05)
    pytest.fail(metrics)


def test_a_web_page_cannot_use_it(server):
    assert status(server, SHORT) == status(server, SHORT, Host="localhost:1") == 200
    assert (
        status(server, SHORT, Origin="https://page.example")
        == status(server, SHORT, Origin="null")
        == 403
    )
    assert status(server, SHORT, Host="page.example", Origin="http://page.example") == 403


def test_any_address_but_loopback_needs_a_key(serve):
    command = [os.environ["HOTSET"], "serve", "missing.gguf", "--host", "0.0.0.0"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 1 and "--api-key" in refused.stderr
    keyed = serve("pythia-14m", "--api-key", "secret")
    assert (
        status(keyed, SHORT) == status(keyed, None, "/metrics", Authorization="Bearer secre") == 401
    )
    assert (
        status(keyed, SHORT, Authorization="Bearer secret") == status(keyed, None, "/health") == 200
    )


def test_bad_requests_have_openais_shape(server):
    assert [status(server, body) for body in (b"{", b"[]", b"\xff", {"prompt": 5})] == [400] * 4
    assert (status(server, None, "/v1/missing"), status(server)) == (404, 405)


def test_bodies_batches_and_kv_memory_are_bounded(server, serve):
    assert status(server, {"prompt": "a" * (9 << 20)}) == status(server, SHORT | {"n": 5}) == 413
    listing = {"prompt": " a" * 8000, "echo": True, "logprobs": 20, "n": 4, "max_tokens": 0}
    assert status(server, listing) == 413
    small = serve("pythia-14m", "--kv-memory", "4MiB")
    assert (status(small, SHORT), status(small, SHORT | {"max_tokens": 2000})) == (200, 413)


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_refuses_until_a_disconnect_frees_it(server, stream):
    connection = send(server, ENDLESS | {"stream": stream})
    await_running(server, 4)
    assert status(server, SHORT) == 429
    connection.close()
    await_running(server, 0)
    assert status(server, SHORT) == 200


def test_sigterm_finishes_what_is_running(serve):
    server = serve("SmolLM2-135M-Instruct")
    host, port = server.url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port))):
        response = send(server, ENDLESS | {"max_tokens": 150, "stream": True}).getresponse()
        server.process.terminate()
        events = response.read().decode()
        assert events.count('"length"') == 4 and events.endswith("data: [DONE]\n\n")
        assert server.process.wait(60) == 0

"""A thousand mixed requests from 32 clients, under the sanitizer, with a cache too small for them all."""

import json
import random
import re
import socket
import string
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median

import pytest

from servers import ROOT, Server, serve, wait_until

CLIENTS = 32
ROUNDS = 10
REQUESTS = 1000
# Memory grows while the caches fill, and when a thread or a size of batch is first used. A leak would go on in every
# round of the second half.
TYPICAL_GROWTH_KIB = 100
TOTAL_GROWTH_KIB = 8 << 10

SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "minItems": 3, "maxItems": 3}
BAD_BODIES = [b"", b'{"prompt": ', b"\xff\xfe", b'{"prompt": [99999]}', b'{"prompt": "a", "top_p": 7}']
KINDS = ["whole"] * 3 + ["stream"] * 3 + ["hang up", "abandon", "half a body", "bad body", "too long"]
# These replies start small and together outgrow the cache, so that some must give way. They differ, since
# replies that are alike share their pages.
CROWD = {"prompt": list(string.ascii_lowercase[:16]), "max_tokens": 200, "temperature": 0, "ignore_eos": True}

Request = tuple[str, dict[str, object]]


def make_request(rng: random.Random) -> Request:
    """Many share a prefix of a page or two, and all end differently."""
    text = rng.choice(["", "x" * 70, "y" * 140]) + "".join(rng.choices(string.ascii_letters, k=rng.randrange(4, 60)))
    settings: list[dict[str, object]] = [
        {"temperature": 0, "ignore_eos": True},
        {"temperature": 1, "seed": rng.randrange(1000), "frequency_penalty": 1},
        {"temperature": 1, "seed": 1, "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    ]
    body = rng.choice(settings) | {"max_tokens": rng.randrange(10, 70)}
    if rng.random() < 0.5:
        return "/v1/completions", body | {"prompt": text}
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}


def text_of(data: bytes) -> str:
    """Of a whole reply, or of a chunk."""
    choice = json.loads(data)["choices"][0]
    return str(choice["text"] if "text" in choice else choice.get("message", choice.get("delta")).get("content", ""))


def act(server: Server, kind: str, request: Request, expected: str, rng: random.Random) -> int | None:
    """Behaves as `kind` says, checks any text that comes, and gives the status if it waited for one."""
    path, body = request
    if kind == "abandon":
        server.abandon(path, body).close()
    elif kind == "half a body":
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(f"POST {path} HTTP/1.1\r\nContent-Length: 99\r\n\r\n{{".encode())
    elif kind in ("bad body", "too long"):
        with server.send(
            "/v1/completions", rng.choice(BAD_BODIES) if kind == "bad body" else {"prompt": "a" * 600}
        ) as it:
            assert it.status == 400 and json.load(it)["error"]["message"]
            return it.status
    else:
        with server.send(path, body | {"stream": kind != "whole"}) as response:
            assert response.status == 200, response.read()
            if kind == "whole":
                assert text_of(response.read()) == expected
            elif kind == "stream":
                *chunks, done = re.findall(rb"^data: (.*)", response.read(), re.MULTILINE)
                assert "".join(map(text_of, chunks)) == expected and done == b"[DONE]"
            else:
                lines = [response.readline() for _ in range(rng.randrange(12))]
                assert expected.startswith("".join(text_of(line[6:]) for line in lines if line.startswith(b"data: {")))
            return response.status
    return None


def crowd(server: Server) -> list[str]:
    with server.send("/v1/completions", CROWD) as response:
        return [choice["text"] for choice in json.load(response)["choices"]]


def resident_kib(server: Server) -> int:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[0])


@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_soak(family: str) -> None:
    rng, model = random.Random(0), str(ROOT / f"tests/data/families/{family}.gguf")
    requests, expected = [make_request(rng) for _ in range(60)], list[str]()
    # Alone, one at a time, and on a server of their own.
    with serve(model, "--parallel", "1") as alone:
        for path, body in requests:
            with alone.send(path, body) as response:
                expected.append(text_of(response.read()))
        crowds_texts = crowd(alone)
    assert len(set(expected)) > 50

    # With an arena for each thread, glibc takes thousands of requests to reach its own peak.
    variables = {"SANITIZE": "1", "MALLOC_ARENA_MAX": "1"}
    with serve(model, "-c", "512", "-ub", "32", **variables) as server, ThreadPoolExecutor(CLIENTS) as pool:

        def one(seed: int) -> int | None:
            rng = random.Random(seed)
            index = rng.randrange(len(requests))
            return act(server, rng.choice(KINDS), requests[index], expected[index], rng)

        statuses, memory = Counter[int | None](), list[int]()
        for first in range(ROUNDS):
            crowded = pool.submit(crowd, server) if first % 3 == 0 else None
            statuses.update(pool.map(one, range(first, REQUESTS, ROUNDS)))
            assert not crowded or crowded.result() == crowds_texts
            wait_until(lambda: server.metric("replies_running") + server.metric("replies_waiting") == 0)
            memory.append(resident_kib(server))
        names = ["preemptions", "replies_cancelled", "cached_tokens", "replies_failed"]
        counts = {name: server.metric(f"{name}_total") for name in names}
        print(f"{family}: {dict(statuses)}, {counts}, resident KiB {memory}")
        assert counts.pop("replies_failed") == 0 and all(counts.values())
        assert server.metric("cache_used_tokens") == 0
        growth = [after - before for before, after in pairwise(memory)]
        assert median(growth[ROUNDS // 2 :]) < TYPICAL_GROWTH_KIB and sum(growth) < TOTAL_GROWTH_KIB
        with server.send("/metrics") as response:
            assert b'status="5' not in response.read()
        assert "RaddleSanitizer: 0 hazards" in server.stop()

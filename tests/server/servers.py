"""Starts `raddle serve` on loopback, and talks to it without a client library."""

import json
import os
import re
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path

from openai import OpenAI

ROOT = Path(__file__).resolve().parents[2]
RADDLE = os.environ.get("RADDLE", str(ROOT / "target/debug/raddle"))
TINY = str(ROOT / "tests/data/families/llama.gguf")
# Only a test that has failed waits this many seconds.
PATIENCE = 120


@dataclass
class Endpoint:
    """A port of this machine that speaks the API."""

    port: int

    def client(self, key: str = "none") -> OpenAI:
        url = f"http://127.0.0.1:{self.port}/v1"
        # Strict validation holds every response to the package's types.
        return OpenAI(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE, _strict_response_validation=True)

    @contextmanager
    def send(self, path: str, body: Mapping[str, object] | bytes | None = None) -> Iterator[HTTPResponse]:
        """Leaving the block closes the connection, whatever is still unread."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        try:
            data = json.dumps(body).encode() if isinstance(body, Mapping) else body
            connection.request("GET" if body is None else "POST", path, data)
            with connection.getresponse() as response:
                yield response
        finally:
            connection.close()

    def abandon(self, path: str, body: Mapping[str, object]) -> socket.socket:
        """Sends a request whose reply is never read."""
        data = json.dumps(body).encode()
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(f"POST {path} HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
        return connection

    def metric(self, name: str) -> float:
        with self.send("/metrics") as response:
            lines = response.read().decode().splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"raddle_{name} "))


@dataclass
class Server(Endpoint):
    process: "subprocess.Popen[str]"

    def stop(self) -> str:
        """Ends it as a supervisor would, and gives all that it has written since it began to listen."""
        self.process.terminate()
        output, _ = self.process.communicate(timeout=PATIENCE)
        assert self.process.returncode == 0, output
        return output


def command(model: str, *flags: str) -> list[str]:
    return [RADDLE, "serve", "-m", model, "--device", "cpu", "--port", "0", *flags]


@contextmanager
def serve(model: str, *flags: str, **variables: str) -> Iterator[Server]:
    environment = {name: value for name, value in os.environ.items() if name != "RADDLE_API_KEY"} | variables
    with subprocess.Popen(
        command(model, *flags), env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            assert process.stdout
            said = ""
            while not (found := re.search(r"http://127\.0\.0\.1:(\d+)/v1", said)):
                assert (line := process.stdout.readline()), f"the server ended: {said}"
                said += line
            yield Server(int(found[1]), process)
        finally:
            process.kill()


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)

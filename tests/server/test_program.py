"""What the program adds to the server: keys from outside, signals, and a place behind a balancer."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
from openai.types.chat import ChatCompletionUserMessageParam as Turn

from servers import PATIENCE, ROOT, TINY, Endpoint, Server, command, serve, wait_until


def test_keys_come_from_a_flag_a_file_and_a_variable_and_are_never_shown(tmp_path: Path) -> None:
    (file := tmp_path / "keys").write_text("secret-a\r\n\r\n secret-b\n")
    with serve(TINY, "--api-key", "secret-c", "--api-key-file", str(file), RADDLE_API_KEY="secret-d") as server:
        for letter in "abcd":
            assert server.client(f"secret-{letter}").models.list().data[0].id == "llama"
        with pytest.raises(openai.AuthenticationError):
            server.client("secret-e").models.list()
        assert "secret" not in server.stop()


@pytest.mark.parametrize(
    ("flags", "variables", "reason"),
    [
        (["--host", "0.0.0.0"], {}, "--no-api-key"),
        (["--api-key-file", os.devnull], {}, "holds no key"),
        ([], {"RADDLE_API_KEY": ""}, "RADDLE_API_KEY"),
        (["--api-key", "a secret"], {}, "no spaces"),
    ],
)
def test_an_unsafe_start_is_refused(flags: list[str], variables: dict[str, str], reason: str) -> None:
    # With no model it could not come to listen, even if the check were lost.
    ended = subprocess.run(command("./none.gguf", *flags), env=variables, capture_output=True, text=True)
    assert ended.returncode == 1 and reason in ended.stderr and "secret" not in ended.stderr


@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGTERM, signal.SIGINT]])
def test_a_signal_drains_and_a_second_ends(signals: list[signal.Signals]) -> None:
    with serve(TINY) as server, socket.socket() as slow:
        assert server.process.stdout
        # A request whose body is still to come keeps the server draining for as long as the test wants.
        body = json.dumps({"prompt": "a", "stream": True}).encode()
        slow.connect(("127.0.0.1", server.port))
        slow.sendall(b"POST /v1/completions HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(body))
        assert b"100 Continue" in slow.recv(100)
        server.process.send_signal(signals[0])
        assert "finishing" in server.process.stdout.readline()
        if signals[1:]:
            server.process.send_signal(signals[1])
            assert slow.recv(100) == b""
        else:
            slow.sendall(body)
            assert b"data: [DONE]" in slow.makefile("rb").read()
        assert server.process.wait(PATIENCE) == 0


@contextmanager
def balancer(replicas: list[Server], folder: Path) -> Iterator[Endpoint]:
    """nginx with the configuration that the manual gives, on other ports."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port: int = free.getsockname()[1]
    [config] = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/server.md").read_text(), re.DOTALL)
    ports = {"8080": port, "8081": replicas[0].port, "8082": replicas[1].port}
    (folder / "nginx.conf").write_text(re.sub(r"808\d", lambda found: str(ports[found[0]]), config))

    def is_listening() -> bool:
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    nginx = shutil.which("nginx") or "/usr/sbin/nginx"
    settings = "daemon off; master_process off;"
    with subprocess.Popen([nginx, "-p", str(folder), "-c", "nginx.conf", "-e", "stderr", "-g", settings]) as process:
        try:
            wait_until(is_listening)
            yield Endpoint(port)
        finally:
            process.terminate()


def test_two_replicas_behind_nginx_are_one_server(tmp_path: Path) -> None:
    def converse(endpoint: Endpoint) -> list[str]:
        """Each turn of it may go to another replica."""
        chat, replies = endpoint.client().chat.completions, list[str]()
        for _ in range(4):
            turns = [Turn(role="user", content=text) for text in ["", *replies]]
            stream = chat.create(model="llama", messages=turns, max_tokens=12, seed=1, stream=True)
            replies.append("".join(chunk.choices[0].delta.content or "" for chunk in stream))
        return replies

    with serve(TINY) as first, serve(TINY) as second, balancer([first, second], tmp_path) as both:
        through = converse(both)
        assert [replica.metric("replies_finished_total") for replica in (first, second)] == [2, 2]
        assert through == converse(first) and len(set(through)) == 4
        with pytest.raises(openai.PermissionDeniedError):
            both.client().models.list(extra_headers={"Host": "other.example"})
        first.stop()
        assert converse(both) == through

"""OpenAI's own client against the real server on SmolLM2."""

import json
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, cast

import openai
import pytest
from openai import OpenAI
from openai.types.chat import ChatCompletionMessageParam
from pydantic import BaseModel, Field

from servers import Server, serve, wait_until

SMOLLM2 = os.environ["RADDLE_TEST_SMOLLM2"]
FRANCE: list[ChatCompletionMessageParam] = [{"role": "user", "content": "What is the capital of France?"}]
PARIS = "The capital of France is Paris."
ASK: dict[str, Any] = {"model": "smol", "messages": FRANCE, "temperature": 0}


class Place(BaseModel):
    city: str = Field(max_length=12)
    continent: Literal["Asia", "Europe"]


class Trip(BaseModel):
    to: Place
    days: int = Field(ge=2, le=9)


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    with serve(SMOLLM2, "--alias", "smol", "-c", "2048") as server:
        yield server
        assert "France" not in server.stop()


@pytest.fixture(scope="module")
def client(server: Server) -> OpenAI:
    return server.client()


def test_models(client: OpenAI) -> None:
    assert [model.id for model in client.models.list()] == ["smol"] == [client.models.retrieve("smol").id]


def test_plain(client: OpenAI) -> None:
    reply = client.chat.completions.create(model="smol", messages=FRANCE, temperature=0, max_completion_tokens=7)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (PARIS, "length")
    assert reply.usage and (reply.usage.prompt_tokens, reply.usage.total_tokens) == (37, 44)


def test_streamed_to_a_stop_string_across_tokens(client: OpenAI) -> None:
    *chunks, last = client.chat.completions.create(
        **ASK, stop=["ce is"], stream=True, stream_options={"include_usage": True}
    )
    pieces = [chunk.choices[0].delta.content for chunk in chunks]
    assert pieces == ["", "The", " capital", " of", " Fran", None]
    assert chunks[-1].choices[0].finish_reason == "stop" and len({chunk.id for chunk in chunks}) == 1
    assert last.choices == [] and last.usage and last.usage.completion_tokens == 5


def test_logprobs(client: OpenAI) -> None:
    logprobs = client.chat.completions.create(**ASK, max_tokens=7, logprobs=True, top_logprobs=3).choices[0].logprobs
    assert logprobs and logprobs.content
    assert b"".join(bytes(entry.bytes or []) for entry in logprobs.content).decode() == PARIS
    for entry in logprobs.content:
        top = [other.logprob for other in entry.top_logprobs]
        assert len(top) == 3 and entry.logprob == max(top) and 0.3 < sum(map(math.exp, top)) < 1.0001


def test_a_seed_repeats(client: OpenAI) -> None:
    def draw(seed: int) -> list[str]:
        reply = client.completions.create(model="smol", prompt="Once upon a time", seed=seed, n=2, temperature=1.5)
        return [choice.text for choice in reply.choices]

    first = draw(5)
    assert first == draw(5) and len({*first, *draw(50)}) == 4


def test_completions(client: OpenAI) -> None:
    asked: dict[str, Any] = {"model": "smol", "prompt": "1, 2, 3,", "max_tokens": 6, "temperature": 0}
    assert client.completions.create(**asked, logprobs=2).choices[0].text == " 4, 5,"
    # The package's type for a chunk of text wants a reason to finish in each, which no server sends.
    with client.completions.with_streaming_response.create(**asked, stream=True) as response:
        *chunks, done = [line.removeprefix("data: ") for line in response.iter_lines() if line]
    assert "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks) == " 4, 5," and done == "[DONE]"


def test_schema(client: OpenAI) -> None:
    whole = client.chat.completions.parse(**ASK, response_format=Trip).choices[0]
    assert isinstance(whole.message.parsed, Trip) and whole.finish_reason == "stop"
    with client.chat.completions.stream(**ASK, response_format=Trip) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == whole.message.parsed
    anything = client.chat.completions.create(**ASK, response_format={"type": "json_object"}, max_tokens=4)
    assert (anything.choices[0].message.content or "").startswith("{")


@pytest.mark.parametrize(
    ("change", "error", "code"),
    [
        ({"model": "other"}, openai.NotFoundError, "model_not_found"),
        ({"temperature": 7}, openai.BadRequestError, "invalid_value"),
        ({"tools": [openai.pydantic_function_tool(Place)]}, openai.BadRequestError, "unsupported_parameter"),
        ({"messages": FRANCE * 300}, openai.BadRequestError, "context_length_exceeded"),
        ({"user": "a" * (5 << 20)}, openai.APIStatusError, "request_too_large"),
        ({"extra_headers": {"Origin": "https://other.example"}}, openai.PermissionDeniedError, "forbidden"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_errors(
    client: OpenAI, change: dict[str, Any], error: type[openai.APIStatusError], code: str, stream: bool
) -> None:
    with pytest.raises(error) as caught:
        client.chat.completions.create(**ASK | change, stream=stream)
    assert caught.value.code == code


def test_a_batch_and_a_cached_prefix_change_no_text(server: Server, client: OpenAI) -> None:
    def complete(prompt: str) -> tuple[str, int | None]:
        reply = client.completions.create(model="smol", prompt=prompt, temperature=0, max_tokens=10)
        assert reply.usage and reply.usage.prompt_tokens_details
        return reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens

    topics = "sea sky war art law tea ice oil gold rain wine moon fire snow iron silk".split()
    prompts = [f"{'Listen. ' * (index % 3)}A fact about {topic}:" for index, topic in enumerate(topics)]
    alone, steps = [complete(prompt) for prompt in prompts], server.metric("steps_total")
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(complete, prompts)) == alone
    assert len(set(alone)) == len(prompts) and server.metric("steps_total") - steps < 80

    long = " and ".join(topics * 5) + " are"
    (cold, none), (warm, cached) = complete(long), complete(long)
    assert (warm, none, cached) == (cold, 0, 128)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_work(server: Server, stream: bool) -> None:
    finished, cancelled = server.metric("replies_finished_total"), server.metric("replies_cancelled_total")
    with server.abandon("/v1/completions", {"prompt": "1,", "max_tokens": 2000, "ignore_eos": True, "stream": stream}):
        wait_until(lambda: server.metric("replies_running") == 1)
    wait_until(lambda: server.metric("replies_running") == 0)
    assert server.metric("replies_finished_total") == finished and server.metric("replies_cancelled_total") > cancelled


def test_tools_and_reasoning() -> None:
    """SmolLM2 knows neither, so it gets a template that has them, and is made to call."""
    with serve(SMOLLM2, "-c", "1024", "--chat-template", str(Path(__file__).with_name("tools.jinja"))) as server:
        chat = server.client().chat.completions
        tools: dict[str, Any] = {"tools": [openai.pydantic_function_tool(Place)], "parallel_tool_calls": False}
        whole = chat.parse(**ASK | tools, tool_choice="required").choices[0]
        [call] = whole.message.tool_calls or []
        assert isinstance(call.function.parsed_arguments, Place)
        assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
        with chat.stream(**ASK | tools, tool_choice={"type": "function", "function": {"name": "Place"}}) as stream:
            streamed = stream.get_final_completion().choices[0].message
        assert [each.function.arguments for each in streamed.tool_calls or []] == [call.function.arguments]

        for turn in (whole.message, streamed):
            result = {"role": "tool", "tool_call_id": call.id, "content": "Paris"}
            messages = cast(list[ChatCompletionMessageParam], [*FRANCE, turn, result])
            assert (
                chat.create(model="smol", messages=messages, **tools, temperature=0, max_tokens=4)
                .choices[0]
                .message.content
            )

        thinking = chat.create(**ASK, reasoning_effort="medium", max_tokens=4).choices[0].message
        assert thinking.content == "" and (thinking.model_extra or {})["reasoning_content"]

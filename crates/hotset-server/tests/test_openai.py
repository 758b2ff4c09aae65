"""The official client. The expected answers are those of `transformers`."""

from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."


@pytest.fixture(scope="module")
def client(serve):
    return serve(MODEL).client


def chat(client, **options):
    return client.chat.completions.create(**{"model": MODEL, "messages": QUESTION} | options)


def test_the_model_is_listed(client):
    assert (
        [model.id for model in client.models.list()]
        == [client.models.retrieve(MODEL).id]
        == [MODEL]
    )


def test_a_chat_whole_and_streamed(client):
    whole = chat(client, logprobs=True, top_logprobs=2)
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        ANSWER,
        "stop",
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (37, 7)
    assert "".join(token.token for token in choice.logprobs.content) == ANSWER
    assert all(token.logprob == token.top_logprobs[0].logprob for token in choice.logprobs.content)

    options = {"logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}}
    *chunks, last = chat(client, stream=True, **options)
    parts = [chunk.choices[0] for chunk in chunks]
    assert "".join(part.delta.content for part in parts) == ANSWER and last.usage == whole.usage
    assert (
        [part.delta.role for part in parts if part.delta.role]
        == [parts[0].delta.role]
        == ["assistant"]
    )
    assert (
        [part.finish_reason for part in parts if part.finish_reason]
        == [parts[-1].finish_reason]
        == ["stop"]
    )
    assert [
        token for part in parts if part.logprobs for token in part.logprobs.content
    ] == choice.logprobs.content

    follow_up = [
        *QUESTION,
        choice.message,
        {"role": "user", "content": [{"type": "text", "text": "And of Italy?"}]},
    ]
    assert (
        chat(client, messages=follow_up).choices[0].message.content
        == "The capital of Italy is Rome."
    )


def test_stop_length_seed_and_n(client):
    assert chat(client, stop=["France is"]).choices[0].message.content == "The capital of "
    assert chat(client, max_completion_tokens=2).choices[0].finish_reason == "length"
    options = {"temperature": 1.5, "seed": 7, "max_tokens": 12}
    texts = [choice.message.content for choice in chat(client, n=3, **options).choices]
    streamed = ["", "", ""]
    for chunk in chat(client, n=3, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert streamed == texts and len(set(texts)) > 1
    assert chat(client, **options).choices[0].message.content == texts[0]


def test_a_response_format(client):
    class Capital(pydantic.BaseModel):
        capital: Literal["Rome", "Paris"]

    parsed = client.chat.completions.parse(model=MODEL, messages=QUESTION, response_format=Capital)
    assert parsed.choices[0].message.parsed == Capital(capital="Paris")
    free = chat(client, response_format={"type": "json_object"}, max_tokens=8)
    assert free.choices[0].message.content.startswith("{")


def test_an_echo_lists_the_prompt_and_every_chosen_token(client):
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    turns = [f"system\n{system}", f"user\n{QUESTION[0]['content']}", f"assistant\n{ANSWER}"]
    ended = "<|im_end|>\n".join(f"<|im_start|>{turn}" for turn in turns)
    options = {"model": MODEL, "echo": True, "logprobs": 1}
    plain, stopped = client.completions.create(
        prompt=["One, two, three,", ended], max_tokens=1, **options
    ).choices
    assert plain.text == "One, two, three, four" == "".join(plain.logprobs.tokens)
    assert plain.logprobs.text_offset == [0, 3, 4, 8, 9, 15, 16]
    assert plain.logprobs.token_logprobs[0] is None and plain.logprobs.top_logprobs[0] is None
    assert plain.logprobs.top_logprobs[-1] == {" four": plain.logprobs.token_logprobs[-1]}
    assert (stopped.text, stopped.finish_reason, stopped.logprobs.tokens[-1]) == (
        ended,
        "stop",
        "<|im_end|>",
    )
    (scored,) = client.completions.create(prompt=plain.text, max_tokens=0, **options).choices
    assert scored.logprobs == plain.logprobs


def test_clients_together_get_what_they_get_alone(client):
    def ask(number):
        options = {"prompt": [100 + number, 200], "temperature": 1, "seed": number}
        chunks = client.completions.create(model=MODEL, stream=True, **options)
        return "".join(chunk.choices[0].text for chunk in chunks)

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == list(map(ask, range(12)))


@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": 0.5},
        {"logit_bias": {"5": 10}},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"reasoning_effort": "high"},
        {"n": 0},
        {"max_tokens": -1},
        {"stop": [5]},
        {"top_logprobs": 3},
        {"response_format": {"type": "yaml"}},
        {"messages": []},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
    ],
)
def test_what_is_not_supported_is_refused_by_name(client, options):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, **options)
    assert [refusal.value.param] == list(options) and refusal.value.type == "invalid_request_error"


def test_what_is_off_is_accepted_and_a_long_prompt_is_not(client):
    assert chat(
        client, frequency_penalty=0, logit_bias={}, tools=[], user="a", max_tokens=1
    ).choices
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model=MODEL, prompt=" a" * 9000, stream=True)
    assert refusal.value.code == "context_length_exceeded"

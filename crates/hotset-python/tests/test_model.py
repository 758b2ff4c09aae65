"""The API. The expected ids and answers are those of `transformers`."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import hotset
import numpy as np
import pytest

PROMPT = "Once upon a time"


def test_generate_gives_ids_for_ids_text_for_text_and_a_batch_for_a_list(model):
    ids = model.encode(PROMPT)
    new = model.generate(ids, 8)
    assert new == [13, 359, 452, 247, 1643, 2909, 281, 755] == model.generate(np.array(ids), 8)
    assert model.generate(PROMPT, 8) == model.decode(new) == "".join(model.stream(PROMPT, 8))
    assert model.generate([PROMPT, ids], 8) == [model.decode(new), new]
    assert model.generate([]) == []


def test_threads_and_batches_get_what_they_get_alone(model):
    prompts = [f"Chapter {number}" for number in range(24)]
    options = {"temperature": 0.9, "seed": 3, "stop": "the"}
    alone = [model.generate(prompt, 20, **options) for prompt in prompts]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda p: "".join(model.stream(p, 20, **options)), prompts)) == alone
    assert model.generate(prompts, 20, **options) == alone


def test_scores_choices_and_logprobs_agree_with_the_logits(model):
    text = "The capital of France is Paris"
    ids, logits, score = model.encode(text), model.logits(text), model.score(text)
    assert logits.shape == (len(ids), model.info.vocab) and logits.dtype == np.float32
    assert np.array_equal(model.logits(ids, last=True), logits[-1])
    logprobs = logits - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True)
    assert np.allclose(score.logprobs, logprobs[range(len(ids) - 1), ids[1:]], atol=1e-4)
    assert score.perplexity == pytest.approx(np.exp(-score.logprobs.mean()))

    ranked = model.choose("The capital of France is", [" spoon", " Paris"])
    assert ranked[0][:2] == (" Paris", pytest.approx(score.logprobs[-1]))
    done = model.complete(text, 1, logprobs=3)
    assert [token for token, _ in done.alternatives[0]] == list(np.argsort(-logits[-1])[:3])
    assert done.logprobs[0] == pytest.approx(logprobs[-1].max(), abs=1e-4)


def test_chat_and_constraints():
    model = hotset.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
    question = "What is the capital of France?"
    assert model.chat(question) == "The capital of France is Paris."
    schema = {
        "type": "object",
        "properties": {"capital": {"enum": ["Rome", "Paris"]}},
        "required": ["capital"],
        "additionalProperties": False,
    }
    messages = [{"role": "user", "content": question}]
    assert json.loads(model.generate(messages, schema=schema)) == {"capital": "Paris"}
    assert model.generate("It was the year ", regex=r"\d{4}").isdigit()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda m: m.generate(" a" * 3000), ValueError, "context of 2048"),
        (lambda m: m.generate([1, 99999]), ValueError, "99999"),
        (lambda m: m.generate([-1]), ValueError, "vocabulary"),
        (lambda m: m.generate("a", -1), ValueError, "max_tokens"),
        (lambda m: m.generate("a", top_p=2), ValueError, "top-p"),
        (lambda m: m.generate("a", temprature=1), TypeError, "temperature"),
        (lambda m: m.generate(b"a"), TypeError, "bytes"),
        (lambda m: m.stream("a", regex="("), ValueError, "constrain"),
        (lambda m: m.chat("a"), ValueError, "chat template"),
        (lambda m: hotset.Model("missing.gguf"), FileNotFoundError, "missing.gguf"),
        (lambda m: hotset.Model("pythia-14m", dtype="q3"), ValueError, "q8_0"),
    ],
)
def test_bad_input_names_its_cause(model, call, error, words):
    with pytest.raises(error, match=words):
        call(model)


def test_a_model_pickles_as_its_name_and_options():
    model = hotset.Model("pythia-14m", dtype="q4_0", ctx=99)
    pickled = pickle.dumps(model)
    copy = pickle.loads(pickled)
    assert len(pickled) < 1000 and copy.info.context == 99
    assert copy.generate(PROMPT, 20) == model.generate(PROMPT, 20)


def test_the_gpu_and_a_budget_are_options(model):
    on_gpu = hotset.Model("pythia-14m", device="gpu", vram="40M")
    assert "on the GPU" in on_gpu.info.placement
    assert on_gpu.generate(PROMPT, 8) == model.generate(PROMPT, 8)
    with pytest.raises(ValueError, match="needs at least"):
        hotset.Model("pythia-14m", ram=1 << 20)
    with pytest.raises(ValueError, match="cpu or gpu"):
        hotset.Model("pythia-14m", device="cuda")

"""A loaded model."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from . import _arguments
from ._native import Engine
from ._types import Choice, Completion, Ids, Info, Messages, Prompt, Sampling, Score

_USUAL_TOKENS = 256
_T = TypeVar("_T")


class Model:
    """A GGUF file, a checkpoint folder, a llama2.c file, a Hugging Face id or a short name.

    Calls release the GIL, and those of several threads are batched. A model pickles as its path
    and options, and loads itself again in a forked child.

    `threads` defaults to `OMP_NUM_THREADS` where that is set. Workers are pinned only to `cores`,
    such as `"0-3"`. `kv_memory` bounds, in bytes, the KV caches of all calls together. `ram`
    bounds the whole process, in bytes or like `"4GiB"`; weights past it are read from disk. With
    `device="gpu"`, `vram` bounds the GPU's memory in the same way.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        dtype: str | None = None,
        head_dtype: str | None = None,
        threads: int | None = None,
        cores: str | Iterable[int] | None = None,
        ctx: int | None = None,
        isa: str | None = None,
        require_cache: bool = False,
        kv_memory: int | None = None,
        ram: int | str | None = None,
        device: str = "cpu",
        vram: int | str | None = None,
        gpu_only: bool = False,
    ) -> None:
        self._name = os.path.abspath(model) if os.path.exists(model) else os.fspath(model)
        self._options: dict[str, Any] = {
            "dtype": dtype,
            "head_dtype": head_dtype,
            "threads": threads,
            "cores": cores if isinstance(cores, str | None) else ",".join(map(str, cores)),
            "ctx": ctx,
            "isa": isa,
            "require_cache": require_cache,
            "kv_memory": kv_memory,
            "ram": None if ram is None else str(ram),
            "device": device,
            "vram": None if vram is None else str(vram),
            "gpu_only": gpu_only,
        }
        self._loaded = Engine(self._name, self._options), os.getpid()

    @property
    def _engine(self) -> Engine:
        if self._loaded[1] != os.getpid():
            self._loaded = Engine(self._name, self._options), os.getpid()
        return self._loaded[0]

    def __reduce__(self) -> tuple[Callable[[], "Model"], tuple[()]]:
        return partial(type(self), self._name, **self._options), ()

    def __repr__(self) -> str:
        return f"hotset.Model({self._name!r})"

    @property
    def info(self) -> Info:
        return Info(*self._engine.info())

    def encode(self, text: str | Messages, *, special: bool = True) -> list[int]:
        """The ids of a text, with any BOS unless `special` is off, or of a conversation."""
        return self._engine.encode(_arguments.prompt(text), special)

    def decode(self, tokens: Ids) -> str:
        """The text of `tokens`. Special tokens have none."""
        return self._engine.decode(_arguments.ids(tokens))

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: str | Messages, max_tokens: int | None = ..., **sampling: Unpack[Sampling]
    ) -> str: ...
    @overload
    def generate(
        self, prompt: Ids, max_tokens: int | None = ..., **sampling: Unpack[Sampling]
    ) -> list[int]: ...
    @overload
    def generate(
        self, prompt: Iterable[Prompt], max_tokens: int | None = ..., **sampling: Unpack[Sampling]
    ) -> list[Any]: ...
    def generate(
        self,
        prompt: Prompt | Iterable[Prompt],
        max_tokens: int | None = _USUAL_TOKENS,
        **sampling: Unpack[Sampling],
    ) -> str | list[Any]:
        """Continues `prompt`: new ids for ids, and otherwise text. A list of prompts is a batch."""
        prompts, is_batch = _arguments.batch(prompt)
        completions = _raised(self.complete_each(prompts, max_tokens, **sampling))
        results = [
            done.text
            if isinstance(given, str) or any(isinstance(first, Mapping) for first in given[:1])
            else done.tokens
            for given, done in zip(prompts, completions, strict=True)
        ]
        return results if is_batch else results[0]

    def complete(
        self, prompt: Prompt, max_tokens: int | None = _USUAL_TOKENS, **sampling: Unpack[Sampling]
    ) -> Completion:
        """Like `generate`, with the text, the ids, any log-probabilities and why it ended."""
        return _raised(self.complete_each([prompt], max_tokens, **sampling))[0]

    def complete_each(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int | None = _USUAL_TOKENS,
        **sampling: Unpack[Sampling],
    ) -> list[Completion | Exception]:
        """Completes a batch. A prompt that fails has its exception in its place."""
        plain = _arguments.sampling(max_tokens, sampling)
        return _each(prompts, lambda valid: self._engine.complete(valid, plain), Completion)

    def stream(
        self, prompt: Prompt, max_tokens: int | None = _USUAL_TOKENS, **sampling: Unpack[Sampling]
    ) -> Iterator[str]:
        """Yields the new text as it comes. Dropping the iterator cancels."""
        plain = _arguments.sampling(max_tokens, sampling)
        return self._engine.stream(_arguments.prompt(prompt), plain)

    def chat(
        self, messages: str | Messages, max_tokens: int | None = None, **sampling: Unpack[Sampling]
    ) -> str:
        """Answers a conversation, or one message, through the model's chat template."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if not messages:
            raise ValueError("there are no messages")
        return self.complete(messages, max_tokens, **sampling).text

    @overload
    def score(self, text: Prompt) -> Score: ...  # type: ignore[overload-overlap]
    @overload
    def score(self, text: Iterable[Prompt]) -> list[Score]: ...
    def score(self, text: Prompt | Iterable[Prompt]) -> Score | list[Score]:
        """How likely each token of `text` is. A list of texts is a batch."""
        texts, is_batch = _arguments.batch(text)
        scores = _raised(self.score_each(texts))
        return scores if is_batch else scores[0]

    def score_each(self, texts: Iterable[Prompt]) -> list[Score | Exception]:
        """Scores a batch. A text that fails has its exception in its place."""
        return _each(texts, self._engine.score, Score)

    def choose(self, prompt: Prompt, labels: Sequence[str]) -> list[Choice]:
        """Ranks `labels` by how likely each is to follow `prompt`, best first.

        A label follows the prompt directly, so most need a space at their start.
        """
        if isinstance(labels, str):
            raise TypeError("labels must be a list of texts")
        return [
            Choice(*one) for one in self._engine.choose(_arguments.prompt(prompt), list(labels))
        ]

    def logits(self, prompt: Prompt, *, last: bool = False) -> NDArray[np.float32]:
        """A row of logits after each token of `prompt`, or with `last` only the final vector."""
        rows = self._engine.logits(_arguments.prompt(prompt), last)
        return rows.ravel() if last else rows


def _each(
    prompts: Iterable[Prompt],
    run: Callable[[list[_arguments.Plain]], list[dict[str, Any] | Exception]],
    make: Callable[..., _T],
) -> list[_T | Exception]:
    if isinstance(prompts, str):
        raise TypeError("give a list of texts, not one text")
    plain: list[_arguments.Plain | Exception] = []
    for prompt in prompts:
        try:
            plain.append(_arguments.prompt(prompt))
        except (TypeError, ValueError) as error:
            plain.append(error)
    results = iter(run([one for one in plain if not isinstance(one, Exception)]))
    outcomes = (one if isinstance(one, Exception) else next(results) for one in plain)
    return [one if isinstance(one, Exception) else make(**one) for one in outcomes]


def _raised(outcomes: list[_T | Exception]) -> list[_T]:
    results = []
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
        results.append(outcome)
    return results

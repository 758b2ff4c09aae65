"""What a model takes, and what it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypedDict

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from ._model import Model

Ids: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
Messages: TypeAlias = Sequence[Mapping[str, str]]
Prompt: TypeAlias = str | Ids | Messages
"""A text, token ids, or messages that each have a `role` and a `content`."""


class Sampling(TypedDict, total=False):
    """How to generate. What is left out follows the checkpoint, and is otherwise greedy."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    speculate: bool
    draft: "Model | None"
    logprobs: int | None
    """Report each token's log-probability, with this many alternatives."""
    schema: Mapping[str, Any] | str | None
    """A JSON schema that the output must fit."""
    regex: str | None
    """A regular expression that the whole output must match."""


@dataclass(frozen=True, eq=False)
class Completion:
    """A finished generation."""

    text: str
    tokens: list[int]
    logprobs: NDArray[np.float32]
    """Empty unless `logprobs` was set."""
    alternatives: list[list[tuple[int, float]]]
    prompt_tokens: int
    finish_reason: str
    """`stop` or `length`."""


@dataclass(frozen=True, eq=False)
class Score:
    """How likely a model finds a text."""

    tokens: list[int]
    logprobs: NDArray[np.float32]
    """The natural log of the probability of each token after the first."""
    logprob: float
    """Their sum."""
    perplexity: float
    """NaN for a text of fewer than two tokens."""


class Choice(NamedTuple):
    """One label's standing."""

    label: str
    logprob: float
    probability: float
    """Its share of the probability of all the labels."""


class Info(NamedTuple):
    """A model's limits, and where it lives."""

    context: int
    vocab: int
    threads: int
    placement: str

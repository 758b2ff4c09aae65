"""Classes for Ray Data's `map_batches`.

Each adds columns to its batch, row for row. A row that fails has its reason in `error`, which is
empty for the others.
"""

import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from . import _arguments
from ._model import Model
from ._types import Sampling

if TYPE_CHECKING:
    from ray.data import Dataset

Batch: TypeAlias = dict[str, NDArray[Any]]


class _Stage:
    def __init__(
        self,
        model: Model | str | os.PathLike[str],
        column: str = "text",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """`column` holds the texts, and `options` are those of `Model`."""
        self._model = model if isinstance(model, Model) else Model(model, **(options or {}))
        self._column = column


class Scorer(_Stage):
    """Adds `logprob`, `perplexity` and `error`."""

    def __call__(self, batch: Batch) -> Batch:
        scores = self._model.score_each(batch[self._column])
        return _extended(batch, scores, logprob=math.nan, perplexity=math.nan)


class Generator(_Stage):
    """Adds `completion`, `finish_reason` and `error`."""

    def __init__(
        self,
        model: Model | str | os.PathLike[str],
        column: str = "text",
        options: Mapping[str, Any] | None = None,
        max_tokens: int | None = 256,
        **sampling: Unpack[Sampling],
    ) -> None:
        super().__init__(model, column, options)
        _arguments.sampling(max_tokens, sampling)
        self._max_tokens, self._sampling = max_tokens, sampling

    def __call__(self, batch: Batch) -> Batch:
        done = self._model.complete_each(batch[self._column], self._max_tokens, **self._sampling)
        return _extended(batch, done, completion="", finish_reason="")


def _extended(batch: Batch, outcomes: Sequence[object], **blanks: object) -> Batch:
    """`blanks` names the new columns, each with its value for a row that failed."""
    if taken := batch.keys() & {*blanks, "error"}:
        raise ValueError(f"the data already has a column {min(taken)!r}; rename it")
    added = {
        name: [getattr(one, "text" if name == "completion" else name, blank) for one in outcomes]
        for name, blank in blanks.items()
    }
    added["error"] = [str(one) if isinstance(one, Exception) else "" for one in outcomes]
    kinds = {name: float if isinstance(blanks.get(name), float) else object for name in added}
    return batch | {name: np.array(values, dtype=kinds[name]) for name, values in added.items()}


def run(
    dataset: "Dataset",
    stage: type[Scorer] | type[Generator],
    *,
    workers: int = 1,
    cpus: int = 1,
    batch_size: int = 256,
    **arguments: object,
) -> "Dataset":
    """Maps `stage(**arguments)` over `dataset` on `workers` actors of `cpus` each, in order."""
    from ray.data import ActorPoolStrategy

    mapped = dataset.map_batches(
        stage,
        fn_constructor_kwargs=arguments,
        compute=ActorPoolStrategy(size=workers),
        num_cpus=cpus,
        batch_size=batch_size,
    )
    # Ray otherwise hands blocks on in the order in which they finish.
    mapped.context.execution_options.preserve_order = True
    return mapped

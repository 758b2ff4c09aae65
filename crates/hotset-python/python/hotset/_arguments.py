"""From what callers pass to the plain values that the native half takes."""

import json
import operator
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, TypeAlias

from ._types import Sampling

Plain: TypeAlias = str | list[int] | list[tuple[str, str]]

_DEFAULTS = dict.fromkeys(Sampling.__annotations__) | {"ignore_eos": False, "speculate": True}


def ids(tokens: Iterable[Any]) -> list[int]:
    plain = [operator.index(token) for token in tokens]
    if plain and not 0 <= min(plain) <= max(plain) < 1 << 32:
        raise ValueError(f"token ids from {min(plain)} to {max(plain)} are outside the vocabulary")
    return plain


def prompt(given: object) -> Plain:
    if isinstance(given, str):
        given.encode()  # Raises on a lone surrogate.
        return given
    if isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"a prompt is text, ids or a list of messages, not {type(given).__name__}")
    items = list(given)
    if not items or not isinstance(items[0], Mapping):
        return ids(items)
    turns = [(message.get("role"), message.get("content")) for message in items]
    if not all(isinstance(part, str) for turn in turns for part in turn):
        raise TypeError("each message needs a `role` and a `content`, both text")
    return turns


def batch(given: object) -> tuple[list[Any], bool]:
    """The prompts in `given`, and whether it was a list of them. An empty list is."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given], False
    items = list(given)
    if items and isinstance(items[0], Integral | Mapping):
        return [items], False
    return items, True


def sampling(max_tokens: int | None, given: Sampling) -> dict[str, Any]:
    if unknown := given.keys() - _DEFAULTS.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; these exist: {', '.join(_DEFAULTS)}")
    plain: dict[str, Any] = {**_DEFAULTS, **given, "max_tokens": max_tokens}
    for name in ("max_tokens", "top_k", "seed", "logprobs"):
        if plain[name] is not None and plain[name] < 0:
            raise ValueError(f"{name} must be 0 or more, not {plain[name]}")
    stop, schema, draft = plain["stop"], plain["schema"], plain["draft"]
    if schema is not None and plain["regex"] is not None:
        raise ValueError("give a schema or a regex, not both")
    plain["stop"] = [stop] if isinstance(stop, str) else list(stop or ())
    plain["schema"] = schema if isinstance(schema, str | None) else json.dumps(schema)
    plain["draft"] = draft and draft._engine
    return plain

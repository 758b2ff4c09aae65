"""Language model inference from the fastest memory that can hold the weights."""

from ._model import Model
from ._native import __version__
from ._types import Choice, Completion, Info, Prompt, Sampling, Score

__all__ = ["Choice", "Completion", "Info", "Model", "Prompt", "Sampling", "Score", "__version__"]

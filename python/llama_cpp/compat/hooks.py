"""A caller's functions that edit logits or end a generation."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..errors import ArgumentError
from ..sampling import Sampling

Ids: TypeAlias = NDArray[np.int32]
Logits: TypeAlias = NDArray[np.float32]
LogitsProcessor: TypeAlias = Callable[[Ids, Logits], Logits]
StoppingCriteria: TypeAlias = Callable[[Ids, Logits], bool]


class LogitsProcessorList(list[LogitsProcessor]):
    """Each gets the tokens so far, and the logits that the one before it returned."""

    def __call__(self, input_ids: Ids, scores: Logits) -> Logits:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


class StoppingCriteriaList(list[StoppingCriteria]):
    """Ends a generation once any of them is true."""

    def __call__(self, input_ids: Ids, logits: Logits) -> bool:
        return any(criterion(input_ids, logits) for criterion in self)


def _functions(name: str, given: Any) -> list[Any]:
    functions = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if not all(map(callable, functions)):
        raise arguments.wrong_type(name, given, "a function or a list of functions")
    return functions


def with_hooks(sampling: Sampling, logits_processor: Any, stopping_criteria: Any) -> Sampling:
    processors = LogitsProcessorList(_functions("logits_processor", logits_processor))
    criteria = StoppingCriteriaList(_functions("stopping_criteria", stopping_criteria))

    def edit_logits(tokens: list[int], logits: Logits) -> Logits:
        was_usable = np.isfinite(logits.max())
        edited = np.ascontiguousarray(processors(np.array(tokens, np.int32), logits), np.float32)
        if edited.shape != logits.shape:
            raise ArgumentError(
                f"A logits processor must return logits of the shape {logits.shape}, not {edited.shape}."
            )
        if was_usable and not edited.max() > -np.inf:
            raise ArgumentError("A logits processor made a logit NaN, or ruled out every token.")
        return edited

    def should_stop(tokens: list[int], logits: Logits) -> bool:
        return criteria(np.array(tokens, np.int32), logits)

    return replace(
        sampling,
        edit_logits=edit_logits if processors else None,
        should_stop=should_stop if criteria else None,
    )

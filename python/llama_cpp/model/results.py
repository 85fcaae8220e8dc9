"""The check on what `embed` and `rerank` give back."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..errors import EngineError

_Float = TypeVar("_Float", bound="np.floating[Any]")


def require_finite(what: str, values: NDArray[_Float]) -> NDArray[_Float]:
    if not np.isfinite(values).all():
        raise EngineError(f"The model's {what} are not finite; its weights may be damaged.")
    return values

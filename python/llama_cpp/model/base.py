"""What the parts of `Model` share."""

from typing import NoReturn

from ..errors import ArgumentTypeError, ClosedError
from ..loaded import Loaded


class ModelBase:
    _state: Loaded | None

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("A Model cannot be copied or pickled. Pass its path, and open that again.")

    def _loaded(self) -> Loaded:
        state = self._state
        if state is None:
            raise ClosedError("The model is closed, or was never loaded.")
        return state

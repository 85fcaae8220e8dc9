"""What the parts of `Model` share."""

from ..errors import ClosedError
from ..loaded import Loaded


class ModelBase:
    _state: Loaded | None

    def _loaded(self) -> Loaded:
        state = self._state
        if state is None:
            raise ClosedError("The model is closed, or was never loaded.")
        return state

"""What a generation's tokens mean: which may come next, and what each adds to the text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from .completion import ToolCall

if TYPE_CHECKING:
    from .grammar.matcher import Mask, Matcher


class Reading(NamedTuple):
    answer: bytes  # may end inside a character
    thought: str = ""
    ends_reply: bool = False


class Reader:
    """All is answer, under a grammar if there is one. A chat's `Reply` also finds thoughts and calls.

    A reader need not survive Ctrl-C: after one, its generation restarts it and feeds it every token again.
    """

    def __init__(self, matcher: "Matcher | None" = None) -> None:
        self._matcher = matcher
        self.restart()

    def restart(self) -> None:
        self._tokens: list[int] = []

    def allowed(self) -> "Mask | None":
        """The tokens that may come next, or `None` for all. It is called once before each `feed`."""
        return self._matcher.allowed(self._tokens) if self._matcher else None

    def feed(self, token: int, data: bytes, *, is_last: bool) -> Reading:
        self._tokens.append(token)
        return Reading(data)

    def release(self) -> None:
        """No token follows."""
        self._matcher = None

    def reasoning(self) -> str | None:
        return None

    def tool_calls(self, tokens: Sequence[int]) -> list[ToolCall]:
        """`tokens` are the prompt and the reply, from which the calls get their ids."""
        return []

"""What has been made of a reply so far: its thoughts, its answer and its calls."""

from typing import Any, NamedTuple


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: object = None  # if the model wrote one


class Prose:
    """Text that markers may interrupt. The white space beside a marker belongs to the marker."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self._n_taken = 0
        self._spaces: list[str] = []  # at the end, where a marker may yet follow
        self._gap: str | None = None  # after a marker, what will stand in its place if more text comes

    def add(self, text: str) -> None:
        body = text.rstrip()
        if body:
            self.parts.append(self._joined("".join(self._spaces) + body))
            self._spaces, self._gap = [], None
        if len(body) < len(text):
            self._spaces.append(text[len(body) :])

    def interrupt(self) -> None:
        if self._gap is None:
            self._gap = ("".join(self._spaces) or "\n") if self.parts else ""
        self._spaces = []

    def release(self) -> None:
        """No marker is coming, so the white space at the end is text."""
        if self._gap is None and self._spaces:
            self.parts.append("".join(self._spaces))
            self._spaces = []

    def take(self) -> str:
        """The text since the last call."""
        new, self._n_taken = self.parts[self._n_taken :], len(self.parts)
        return "".join(new)

    def _joined(self, text: str) -> str:
        if self._gap is None:
            return text
        words = text.lstrip()
        _, line_end, indent = text[: len(text) - len(words)].rpartition("\n")
        return self._gap + (indent if line_end else "") + words


class Transcript:
    def __init__(self) -> None:
        self.thoughts = Prose()
        self.answer = Prose()
        self.calls: list[Call] = []
        self.is_thinking = False
        self.expects_marker = True  # whether one may still interrupt the answer

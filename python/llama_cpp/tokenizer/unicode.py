"""The check that a string is text."""

from ..errors import ArgumentError, ArgumentTypeError


def require_text(text: object, name: str) -> None:
    """Refuse what is not a `str`, or has no UTF-8 form. `name` begins the error's sentence."""
    if not isinstance(text, str):
        raise ArgumentTypeError(f"{name} must be a str, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"{name} holds the lone surrogate U+{ord(text[error.start]):04X} at index {error.start}, which "
            "is not a character. It was probably decoded with the wrong encoding, or cut inside a pair."
        ) from None

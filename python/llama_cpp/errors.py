"""Every failure of ours is a `LlamaError` and also the built-in exception that fits."""

# Ways out that several modules give.
ADAPTER_WAY_OUT = "Open its base model, and pass this to apply_lora_from_file."
TEMPLATE_WAY_OUT = "Pass a Jinja template's text as Model(..., chat_template=)."


class LlamaError(Exception):
    """The base of all errors that this package raises."""


class ArgumentError(LlamaError, ValueError):
    """An argument has a value that cannot be used."""


class ArgumentTypeError(LlamaError, TypeError):
    """An argument has the wrong type, or its name is unknown."""


class ChatTemplateError(LlamaError, ValueError):
    """The chat template is missing or broken, or it refused the messages."""


class ClosedError(LlamaError, RuntimeError):
    """The model or context was closed."""


class ContextFullError(LlamaError, ValueError):
    """The tokens do not fit the context."""


class DownloadError(LlamaError, OSError):
    """The hub could not be reached, or it refused a file."""


class EngineError(LlamaError, RuntimeError):
    """The engine could not finish a valid request."""


class FileAccessError(LlamaError, OSError):
    """A file could not be read or written."""


class GrammarError(LlamaError, ValueError):
    """A grammar, regex or schema cannot be used, or a token does not fit it."""


class MissingExtraError(LlamaError, ImportError):
    """A feature needs a library that one of the package's extras installs."""


class ModelFileError(LlamaError, ValueError):
    """A file is not a whole, valid model."""


class ModelNotFoundError(LlamaError, FileNotFoundError):
    """There is no such model, or a part of it or a file that goes with it is missing."""


class OutOfMemoryError(LlamaError, MemoryError):
    """The system refused memory."""


class SessionFileError(LlamaError, ValueError):
    """A session file is damaged, or belongs to another model or kind of context."""


class UnsupportedError(LlamaError, ValueError):
    """The model or setting is valid, but this version cannot run it."""

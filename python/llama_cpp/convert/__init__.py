"""Conversion from a folder of safetensors to GGUF. The work is imported only when there is some to do."""

from pathlib import Path

from ..errors import ArgumentTypeError, FileAccessError, UnsupportedError
from ..safe_files import expanded, explained

TYPE_NAMES = ("F32", "F16", "BF16", "Q8_0", "Q4_0")
DEFAULT_TYPE = "Q8_0"
# Raise this when the same folder would give another file, so that cached conversions are made again.
VERSION = 1


def check_type(type_name: str) -> str:
    """The usual spelling of a format that we can convert to."""
    if not isinstance(type_name, str):
        raise ArgumentTypeError(f"The type must be a string such as 'Q8_0', not {type(type_name).__name__}.")
    if type_name.upper() not in TYPE_NAMES:
        raise UnsupportedError(
            f"Safetensors cannot be converted to {type_name!r}. The types are: {', '.join(TYPE_NAMES)}."
        )
    return type_name.upper()


def check_output(output: Path) -> Path:
    """The file that writing to `output` would replace, past any links."""
    with explained("write", output):
        target = Path(expanded(output)).resolve()
        if target.exists() and not target.is_file():
            raise FileAccessError(f"Cannot write '{output}': it is not a regular file.")
        if not target.parent.is_dir():
            raise FileAccessError(f"Cannot write '{output}': the folder '{target.parent}' does not exist.")
    return target


def convert(folder: Path, output: Path, type_name: str, *, progress: bool, name: str | None = None) -> None:
    """Write the model in `folder` to `output`. `name`, by default the folder's, is what it is called."""
    from .checkpoint import Checkpoint
    from .files import input_files
    from .generation import sampling_keys
    from .vocabulary import vocabulary_keys
    from .writer import write_gguf

    type_name, target = check_type(type_name), check_output(output)
    with explained("read", folder):
        if target in {path.resolve() for path in input_files(folder)}:
            raise FileAccessError(f"Cannot write '{output}': it is one of the model's own files.")
        checkpoint = Checkpoint(folder)
        keys = vocabulary_keys(folder, checkpoint.config, checkpoint.n_vocab) | sampling_keys(folder)
    write_gguf(target, checkpoint, keys, type_name, name or folder.resolve().name, progress=progress)

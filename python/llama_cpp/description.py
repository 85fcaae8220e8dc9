"""What a GGUF file says about its model, whatever the architecture."""

from collections import Counter

from . import _native
from .constants import GGML_TYPE_MXFP4, LLAMA_FTYPE_MOSTLY_MXFP4_MOE
from .fields import Fields, is_integer
from .gguf_file import GGUFFile, ModelKeys


def architecture_name(file: GGUFFile) -> str:
    return ModelKeys(file).text("general.architecture", "unknown")


def architecture_keys(file: GGUFFile) -> Fields:
    return ModelKeys(file, f"{architecture_name(file)}.")


def bytes_by_type(file: GGUFFile) -> list[tuple[str, int]]:
    """Each tensor type's name and bytes, the largest first."""
    sizes: Counter[int] = Counter()
    for tensor in file.tensors.values():
        sizes[tensor.type] += tensor.n_bytes
    return [(_native.type_name(kind).upper(), n_bytes) for kind, n_bytes in sizes.most_common()]


def describe(file: GGUFFile) -> str:
    """Such as "llama 135M Q8_0"."""
    if not file.tensors:
        return architecture_name(file)
    return f"{architecture_name(file)} {_short_count(file.n_params)} {_file_type(file)}"


def _short_count(count: int) -> str:
    for unit, size in (("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if count >= size:
            return f"{count / size:.{1 if count < 10 * size else 0}f}{unit}"
    return str(count)


def _file_type(file: GGUFFile) -> str:
    """The name of the mix, such as Q4_K_M, or else the type that holds the most bytes."""
    from gguf import LlamaFileType

    names = {int(kind): kind.name.partition("_")[2] for kind in LlamaFileType}
    if not any(info.type == GGML_TYPE_MXFP4 and len(info.shape) == 3 for info in file.tensors.values()):
        # Asked for this mix, a model without experts comes out in another type.
        names.pop(LLAMA_FTYPE_MOSTLY_MXFP4_MOE, None)
    stated = file.metadata.get("general.file_type", -1)
    return (is_integer(stated) and names.get(stated)) or bytes_by_type(file)[0][0]

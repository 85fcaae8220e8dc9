"""The types that a whole file can be given, by name."""

from .. import constants
from ..constants import FileType
from ..errors import ArgumentTypeError, UnsupportedError

_NAMES = (
    "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q2_K_S Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K "
    "IQ4_NL IQ4_XS MXFP4_MOE"
)
TYPE_NAMES = tuple(_NAMES.split())
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}
FILE_TYPES = {
    name: constants.LLAMA_FTYPE_ALL_F32 if name == "F32" else FileType[f"LLAMA_FTYPE_MOSTLY_{name}"]
    for name in TYPE_NAMES
}
NAMES_BY_NUMBER: dict[int, str] = {number: name for name, number in FILE_TYPES.items()}
_READ_ONLY = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ3_XXS IQ3_XS IQ3_S IQ3_M TQ1_0 TQ2_0 NVFP4"


def what_is_written(name: str) -> str:
    """For the refusal of the type `name`."""
    known = f"The types are: {', '.join(TYPE_NAMES)}."
    if name.upper() not in _READ_ONLY.split():
        return known
    return f"{name.upper()} files can be run, but not written. {known}"


def is_type_name(name: str) -> bool:
    return name.upper() in (*TYPE_NAMES, *ALIASES)


def check_type(name: str) -> str:
    """The usual spelling of a type that we can write."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"The type must be a string such as 'Q8_0', not {type(name).__name__}.")
    if not is_type_name(name):
        raise UnsupportedError(f"A model cannot be converted to {name!r}. {what_is_written(name)}")
    return ALIASES.get(name.upper(), name.upper())

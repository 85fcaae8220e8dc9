"""One spelling for the names that checkpoints of the same architecture give a tensor."""

import re

# Which of these a name begins with depends on the class that saved it.
_WRAPPERS = re.compile(r"^((model|language_model|transformer|bert|roberta|nomic_bert)\.)+")
_OLDER = {
    ".block_sparse_moe.": ".mlp.",
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
}


def bare_name(name: str) -> str:
    for older, current in _OLDER.items():
        name = name.replace(older, current)
    return _WRAPPERS.sub("", name)

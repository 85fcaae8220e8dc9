"""The library's messages, as a user of the command should read them."""

import re

from . import engine, sampling

_FLAGS = {
    **engine.FLAGS,
    **sampling.FLAGS,
    "revision": "--revision",
    "cache_dir": "--cache-dir",
    "n_thread": "-t",
    "allow_requantize": "--allow-requantize",
    "imatrix": "--imatrix",
    "api_key": "--api-key",
    "max_queue": "--max-queue",
    "max_body_bytes": "--max-body-bytes",
}
_PHRASES = {
    "pass token=..., set": "set",
    "a Jinja template's text as Model(..., chat_template=)": "a Jinja template with --chat-template-file",
    "open it with vocab_only=True": "run 'llama-cpp tokenize'",
    "Read the grammar file first": "Pass the file with --grammar-file",
    "Read the schema file first": "Pass the file with --json-schema-file",
    "pass this to apply_lora_from_file": "pass this with --lora",
    "Call embed.": "Run 'llama-cpp embed'.",
    "Call Model.embed, or pass ContextParams(embeddings=True).": "Run 'llama-cpp embed'.",
    "draft='ngram'": "--draft ngram",
    "Call Model.rerank.": "Use /v1/rerank of 'llama-cpp serve' or 'llama-cpp batch'.",
    "kv_overrides gives": "--override-kv gives",
    "truncate=True": "--truncate",
    "A token id in logit_bias": "A token id in --logit-bias",
}
# Only where a message names a setting: the same word in a path or a quoted value must stay.
_KEYWORD = re.compile(
    r"^\w+(?= must | cannot | has | bans |=|\[)"
    r"|(?:(?<=, or raise )|(?<=, or set )|(?<=\. Pass )|(?<=\. Raise ))\w+"
)


def in_flags(message: str) -> str:
    """A message of the library's, with the command's flags in place of Python's keywords."""
    for phrase, ours in _PHRASES.items():
        message = message.replace(phrase, ours)
    message = _KEYWORD.sub(lambda word: _FLAGS.get(word[0], word[0]), message)
    return re.sub(r"^(-[\w-]+)=", r"\1 ", message)

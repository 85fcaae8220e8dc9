"""Reads what a reranker's files add to its network: its labels, and a decoder's answers and prompt."""

from pathlib import Path

from ..errors import ModelFileError, UnsupportedError
from ..fields import Fields
from ..reranking.pairs import DOCUMENT, QUERY, QWEN3_TEMPLATE, is_template
from . import files
from .modules import LOGIT_SCORE, module_kinds


def answer_tokens(folder: Path, n_vocab: int) -> list[int]:
    """Yes and perhaps no, where sentence-transformers makes a reranker of a language model."""
    if LOGIT_SCORE not in module_kinds(folder):
        return []
    settings = files.read_fields(folder / files.LOGIT_SCORE_CONFIG)
    keys = ["true_token_id", "false_token_id"][: 1 + ("false_token_id" in settings)]
    return [settings.count(key, least=0, most=n_vocab - 1) for key in keys]


def read_labels(config: Fields) -> list[str]:
    named = config.section("id2label")
    n_labels = len(list(named)) or config.count("num_labels", 2)
    if n_labels > 2:
        raise UnsupportedError(
            f"'{config.origin}' describes a classifier with {n_labels} labels. A reranker has one or two."
        )
    return [named.text(str(index), f"LABEL_{index}") for index in range(n_labels)]


def rerank_template(folder: Path, chat_template: str) -> str:
    """sentence-transformers gives a chat template the roles "query" and "document". Without one, Qwen's."""
    from ..chat import budget, sandbox

    if '"document"' not in chat_template and "'document'" not in chat_template:
        return QWEN3_TEMPLATE
    settings = files.read_fields(folder / files.PROMPTS, optional=True)
    instruction = settings.section("prompts").text(settings.text("default_prompt_name", ""), "")
    contents = {"system": instruction, "query": QUERY, "document": DOCUMENT}
    messages = [{"role": role, "content": content} for role, content in contents.items() if content]
    try:
        program = sandbox.build(sandbox.parse(chat_template), {})
        with budget.limited(messages):
            rendered = program.render(messages=messages, add_generation_prompt=True)
    except Exception as error:  # A template is a program, and can raise anything.
        raise ModelFileError(f"The chat template in '{folder}' fails on a pair of texts: {error}") from error
    if not is_template(rendered):
        raise UnsupportedError(
            f"The chat template in '{folder}' must write the query and, once, the document as they are."
        )
    return rendered

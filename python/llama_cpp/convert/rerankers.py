"""Converts what a reranker adds to its network: the head, and a decoder's prompt."""

from pathlib import Path

import numpy as np

from ..constants import LLAMA_POOLING_TYPE_RANK
from ..errors import ModelFileError, UnsupportedError
from ..fields import Fields
from ..hyperparams import Hyperparams
from ..reranking.head import DENSE, LABELS_KEY, OUTPUT, YES_NO, means_yes_first
from ..reranking.pairs import DOCUMENT, QUERY, QWEN3_TEMPLATE, is_template
from . import files
from .checkpoint import Checkpoint, Floats, PlannedTensor
from .modules import LOGIT_SCORE, module_kinds


def read_encoder_head(c: Checkpoint, d: int) -> None:
    """BERT's pooler and classifier are the same two layers as those of RoBERTa's classifier."""
    for dense, output in (("pooler.dense", "classifier"), ("classifier.dense", "classifier.out_proj")):
        if c.has(output):
            labels = _labels(c.config)
            c.copy(DENSE, dense, d, d)
            c.copy(OUTPUT, output, len(labels), d)
            _mark(c, labels)


def read_decoder_head(c: Checkpoint, hp: Hyperparams) -> None:
    """llama.cpp takes a softmax, so there is always a row for yes and then one for no."""
    d = hp.n_embd
    if c.has("score"):
        labels = _labels(c.config)
        stored = c._take("score.weight", (len(labels), d))
        picked = [0] if len(labels) == 1 else [0, 1] if means_yes_first(labels) else [1, 0]
    elif LOGIT_SCORE in module_kinds(c.folder):
        settings = files.read_fields(c.folder / files.LOGIT_SCORE)
        keys = ["true_token_id", "false_token_id"][: 1 + ("false_token_id" in settings)]
        picked = [settings.count(key, least=0, most=hp.n_vocab - 1) for key in keys]
        is_tied = c.config.flag("tie_word_embeddings", False)
        source = "model.embed_tokens" if is_tied and c.has("model.embed_tokens") else "lm_head"
        stored = c._take(f"{source}.weight", (hp.n_vocab, d))
        if is_tied:  # the embedding needs it too
            c._unused["embed_tokens.weight"] = stored
    else:
        return
    # No output matrix is needed, which is the same to the rest of the conversion as a tied one.
    c.ignore("lm_head.weight")
    c.settings["tie_word_embeddings"] = True

    def rows() -> Floats:
        both = np.zeros((2, d), np.float32)
        both[: len(picked)] = [stored.rows(row, row + 1)[0] for row in picked]
        return both

    c.tensors.append(PlannedTensor(f"{OUTPUT}.weight", (2, d), lambda: iter([rows()])))
    _mark(c, YES_NO)


def _labels(config: Fields) -> list[str]:
    named = config.section("id2label")
    n_labels = len(list(named)) or config.count("num_labels", 2)
    if n_labels > 2:
        raise UnsupportedError(
            f"'{config.origin}' describes a classifier with {n_labels} labels. A reranker has one or two."
        )
    return [named.text(str(index), f"LABEL_{index}") for index in range(n_labels)]


def _mark(c: Checkpoint, labels: list[str]) -> None:
    c.keys |= {"pooling_type": int(LLAMA_POOLING_TYPE_RANK), LABELS_KEY: labels}


def rerank_template(folder: Path, chat_template: str) -> str:
    """sentence-transformers gives a chat template the roles "query" and "document". Without one, Qwen's."""
    from ..chat import sandbox

    if '"document"' not in chat_template and "'document'" not in chat_template:
        return QWEN3_TEMPLATE
    settings = files.read_fields(folder / files.PROMPTS, optional=True)
    instruction = settings.section("prompts").text(settings.text("default_prompt_name", ""), "")
    contents = {"system": instruction, "query": QUERY, "document": DOCUMENT}
    messages = [{"role": role, "content": content} for role, content in contents.items() if content]
    try:
        program = sandbox.build(sandbox.parse(chat_template), {})
        rendered = program.render(messages=messages, add_generation_prompt=True)
    except Exception as error:  # A template is a program, and can raise anything.
        raise ModelFileError(f"The chat template in '{folder}' fails on a pair of texts: {error}") from error
    if not is_template(rendered):
        raise UnsupportedError(
            f"The chat template in '{folder}' must write the query and, once, the document as they are."
        )
    return rendered

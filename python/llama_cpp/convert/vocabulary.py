"""Joins a folder's tokenizer files into GGUF's `tokenizer.*` keys."""

import logging
import re
from pathlib import Path
from typing import Any

from gguf import TokenType

from ..errors import ModelFileError, ModelNotFoundError
from ..fields import Fields
from ..gguf_file import CHAT_TEMPLATE_KEY
from ..reranking.pairs import is_template
from ..tokenizer.table import role_keys
from . import files
from .generation import token_ids
from .pieces import Piece, Pieces
from .rerankers import rerank_template
from .tokenizer_json import read_tokenizer_json
from .tokenizer_model import read_tokenizer_model
from .tokenizer_parts import read_bpe_files, read_wordpiece_file

logger = logging.getLogger(__name__)

_ROLES = ("bos", "eos", "unk", "pad")
_END_OF_TURN = ("<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>")
_END_OF_MESSAGE = "<|eom_id|>"


def vocabulary_keys(
    folder: Path, config: Fields, n_vocab: int, *, rerank_prompt: bool = False
) -> dict[str, Any]:
    settings = files.read_fields(folder / files.TOKENIZER_CONFIG, optional=True)
    pieces = _read_pieces(folder, config, settings)
    table = _fit_to_embedding(folder, pieces, n_vocab)
    end_ids = [token for token in token_ids(folder, config, "eos_token_id") if token < n_vocab]
    roles = _find_roles(folder, config, settings, pieces, table)
    if pieces.keys["model"] == "bert":
        roles = dict(sorted((roles | _wordpiece_roles(folder, settings, pieces, table)).items()))
    is_sentencepiece, is_unigram = (pieces.keys["model"] == kind for kind in ("llama", "t5"))
    if is_unigram and "add_sep_token" in pieces.keys and "eos" in roles:
        roles["sep"] = roles["eos"]
    for role, token in roles.items():
        _mark_special(table, token, role, is_sentencepiece=is_sentencepiece or is_unigram)

    keys: dict[str, Any] = pieces.keys | {
        "tokens": [piece.text for piece in table],
        "token_type": [int(piece.type) for piece in table],
        **{role_keys(role)[0]: token for role, token in roles.items()},
        **_end_keys(table, roles.get("eos"), end_ids),
    }
    if is_sentencepiece or is_unigram:
        keys["scores"] = [piece.score for piece in table]
    if is_sentencepiece:
        keys["add_space_prefix"] = settings.flag("add_prefix_space", keys["add_space_prefix"])
    for role in ("bos", "eos"):
        adds = pieces.adds.get(role, settings.flag(f"add_{role}_token", is_sentencepiece and role == "bos"))
        keys[f"add_{role}_token"] = adds and role in roles
    templates = _template_keys(folder, settings, rerank_prompt)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | templates


def _read_pieces(folder: Path, config: Fields, settings: Fields) -> Pieces:
    if (folder / files.TOKENIZER).exists():
        is_gemma4 = config.text("model_type", "").startswith("gemma4")
        pieces = read_tokenizer_json(folder / files.TOKENIZER, is_gemma4=is_gemma4)
    elif (folder / files.SENTENCEPIECE).exists():
        pieces = read_tokenizer_model(folder / files.SENTENCEPIECE)
    elif (folder / files.BPE_MERGES).exists():
        pieces = read_bpe_files(folder, config)
    elif (folder / files.WORDPIECES).exists():
        pieces = read_wordpiece_file(folder, settings)
    else:
        raise ModelNotFoundError(
            f"The model in '{folder}' has no tokenizer: it needs {files.TOKENIZER} or {files.SENTENCEPIECE}, "
            f"or else {files.BPE_VOCABULARY} with {files.BPE_MERGES}, or {files.WORDPIECES}."
        )
    plain = files.read_fields(folder / files.ADDED_TOKENS, optional=True)
    for text in plain:
        pieces.added.setdefault(plain.count(text, least=0), Piece(text, TokenType.USER_DEFINED))
    described = settings.section("added_tokens_decoder")
    for number in described:
        if not re.fullmatch("[0-9]{1,10}", number):
            settings.refuse("added_tokens_decoder", "a token id for each key")
        token = described.section(number)
        kind = TokenType.CONTROL if token.flag("special", False) else TokenType.USER_DEFINED
        pieces.added[int(number)] = Piece(token.text("content"), kind)
    # Gemma lists its runs of marked spaces as added. They stand for spaces, and merges make them.
    for token_id, piece in list(pieces.added.items()):
        is_spaces = pieces.keys["model"] in ("llama", "gemma4") and set(piece.text) == {"▁"}
        if is_spaces and token_id in pieces.by_id:
            del pieces.added[token_id]
    return pieces


def _fit_to_embedding(folder: Path, pieces: Pieces, n_vocab: int) -> list[Piece]:
    """A piece for each row of the embedding, which is often padded past the last token."""
    if (n_pieces := max(pieces.by_id) + 1) > n_vocab:
        raise ModelFileError(
            f"The tokenizer in '{folder}' has {n_pieces:,} tokens, but the model has only {n_vocab:,}."
        )
    if beyond := [piece.text for token, piece in pieces.added.items() if token >= n_vocab]:
        logger.warning(
            "The model in '%s' has no rows for the added tokens %s; they are left out.", folder, beyond
        )
    known = pieces.by_id | pieces.added
    table = [known.get(token) or Piece(f"[PAD{token}]", TokenType.UNUSED) for token in range(n_vocab)]
    first_ids: dict[str, int] = {}
    for token, piece in enumerate(table):
        if (first := first_ids.setdefault(piece.text, token)) != token:
            raise ModelFileError(
                f"The tokenizer in '{folder}' gives {piece.text!r} two ids, {first} and {token}."
            )
    return table


def _find_roles(
    folder: Path, config: Fields, settings: Fields, pieces: Pieces, table: list[Piece]
) -> dict[str, int]:
    """The id of each special token. The tokenizer's files come first, as configs are often left stale."""
    ids = {piece.text: token for token, piece in enumerate(table)}
    older = files.read_fields(folder / files.SPECIAL_TOKENS, optional=True)
    # transformers reads the older file only if the newer one is too old to list the added tokens.
    sources = (settings, older) if "added_tokens_decoder" in settings else (older, settings)
    roles = {}
    for role in _ROLES:
        named = [ids.get(_token_text(source, f"{role}_token")) for source in sources]
        stated = [pieces.roles.get(role)]
        candidates = stated + named if pieces.adds.get(role) else named + stated
        if role in ("bos", "eos"):
            candidates += token_ids(folder, config, f"{role}_token_id")
        if valid := [token for token in candidates if token is not None and token < len(table)]:
            roles[role] = valid[0]
    return roles


def _wordpiece_roles(folder: Path, settings: Fields, pieces: Pieces, table: list[Piece]) -> dict[str, int]:
    """CLS and SEP go around every text. Readers look for them under their own names, or as BOS and EOS."""
    ids, roles = {piece.text: token for token, piece in enumerate(table)}, {}
    for role, twin in (("cls", "bos"), ("sep", "eos")):
        text = _token_text(settings, f"{role}_token") or f"[{role.upper()}]"
        if (token := pieces.roles.get(twin, ids.get(text, len(table)))) >= len(table):
            raise ModelFileError(f"The tokenizer in '{folder}' lacks the token {text!r}.")
        roles[role] = roles[twin] = token
        pieces.adds[twin] = True
    return roles


def _token_text(source: Fields, key: str) -> str:
    return source.section(key).text("content") if isinstance(source.get(key), dict) else source.text(key, "")


def _mark_special(table: list[Piece], token: int, role: str, *, is_sentencepiece: bool) -> None:
    if role == "unk" and is_sentencepiece:
        table[token] = table[token]._replace(type=TokenType.UNKNOWN)
    elif table[token].type == TokenType.USER_DEFINED:
        table[token] = table[token]._replace(type=TokenType.CONTROL)


def _end_keys(table: list[Piece], eos: int | None, end_ids: list[int]) -> dict[str, Any]:
    """GGUF has three keys for tokens that end a text. A model may have more, so we also list them all."""
    ends = list(dict.fromkeys(token for token in (eos, *end_ids) if token is not None))
    if len(ends) < 2:
        return {}
    turns = [token for token in ends if table[token].text in _END_OF_TURN]
    messages = [token for token in ends if table[token].text == _END_OF_MESSAGE]
    others = [token for token in ends[1:] if token not in turns[:1] + messages]
    keys: dict[str, Any] = {"eos_token_ids": ends}
    for role, fitting in (("eot", turns), ("eom", messages)):
        if fitting or others:
            keys[role_keys(role)[0]] = (fitting or others).pop(0)
    return keys


def _template_keys(folder: Path, settings: Fields, rerank_prompt: bool) -> dict[str, Any]:
    if isinstance(settings.get("chat_template"), list):
        templates = {item.text("name"): item.text("template") for item in settings.sections("chat_template")}
    else:
        templates = {"default": settings.text("chat_template", "")}
    for path in sorted(folder.glob(f"{files.MORE_CHAT_TEMPLATES}/*.jinja")):
        templates[path.stem] = files.read_text(path)
    if (folder / files.CHAT_TEMPLATE).exists():
        templates["default"] = files.read_text(folder / files.CHAT_TEMPLATE)
    default = templates.pop("default", "")
    if rerank_prompt and not is_template(templates.get("rerank")):
        templates["rerank"] = rerank_template(folder, default)
    named = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in templates.items()}
    keys: dict[str, Any] = {f"{CHAT_TEMPLATE_KEY}.{name}": text for name, text in named.items()}
    if named:
        keys["tokenizer.chat_templates"] = list(named)
    if default:
        keys[CHAT_TEMPLATE_KEY] = default
    return keys

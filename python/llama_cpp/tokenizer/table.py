"""The tokens of a vocabulary: their texts, their types, and which have a role such as BOS."""

import logging

import numpy as np

from .. import constants
from ..constants import TokenType
from .keys import Keys

_log = logging.getLogger(__name__)

# For each role, the stems of its `*_token_id` keys, best first. "seperator" is the format's spelling.
_ROLE_KEYS = {
    "bos": "bos",
    "eos": "eos",
    "eot": "eot",
    "eom": "eom",
    "unk": "unknown",
    "pad": "padding",
    "cls": "cls",
    "sep": "seperator",
    "prefix": "prefix fim_pre",
    "suffix": "suffix fim_suf",
    "middle": "middle fim_mid",
    "fim_pad": "fim_pad",
    "fim_repo": "fim_rep",
    "fim_sep": "fim_sep",
}
# Many files name no token for these roles, so it is known by its text. The likeliest comes first.
_ROLE_TEXTS = {
    "eot": "<|eot_id|> <|im_end|> <|end|> <end_of_turn> <end_of_utterance> <EOT> _<EOT> [EOT] "
    "<｜end▁of▁sentence｜> <|endoftext|> <|end_of_text|>",
    "eom": "<|eom_id|>",
    "prefix": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|>",
    "suffix": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|>",
    "middle": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> "
    "<|code_middle|> <|middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_repo": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_repo", "fim_sep")
_ENDING_TEXTS = (
    _ROLE_TEXTS["eot"]
    + " <|eom_id|> <|eot|> <|return|> <|call|> <|calls|> <|flush|> </s> <eos> [EOS] <turn|> "
    + "<|tool_response> [e~["
)
_SENTENCEPIECE_ROLES = {"unk": 0, "bos": 1, "eos": 2}
# The first BPE files were Falcon's, and named neither BOS nor EOS.
_FALCON_END = 11


def role_keys(role: str) -> list[str]:
    """The keys that may name the token for a role, best first."""
    return [f"{stem}_token_id" for stem in _ROLE_KEYS[role].split()]


class TokenTable:
    def __init__(self, keys: Keys, *, sentencepiece: bool, wordpiece: bool = False) -> None:
        self._keys = keys
        self.texts = keys.strings("tokens")
        if not self.texts:
            raise keys.damaged("tokens", "is empty")
        self.ids = dict(zip(self.texts, range(len(self.texts)), strict=True))
        self.types = keys.per_token(
            "token_type", len(self.texts), np.array(constants.LLAMA_TOKEN_TYPE_NORMAL, np.int64)
        )
        self.types[(self.types < 0) | (self.types > max(TokenType))] = constants.LLAMA_TOKEN_TYPE_UNDEFINED

        self.roles = {role: self._find_role(role) for role in _ROLE_KEYS}
        if wordpiece:
            self._find_wordpiece_roles()
        for role, token in self._default_roles(sentencepiece).items():
            if self.roles[role] < 0 and token < len(self.texts):
                self.roles[role] = token
        # Converters often leave these untyped, and a message could then spell them.
        for token in (self.roles[role] for role in ("bos", *_ENDING_ROLES)):
            if token >= 0 and (
                "token_type" not in keys or self.types[token] == constants.LLAMA_TOKEN_TYPE_USER_DEFINED
            ):
                self.types[token] = constants.LLAMA_TOKEN_TYPE_CONTROL
        self.endings = self._find_endings()

    def of_type(self, *types: TokenType) -> dict[str, int]:
        """The ids of the tokens of these types, by text."""
        tokens = np.flatnonzero(np.isin(self.types, types)).tolist()
        return {self.texts[token]: token for token in tokens if self.texts[token]}

    def plain_ids(self) -> dict[str, int]:
        """The tokens that merges may make: never a control token, whatever the text spells."""
        ids = self.ids.copy()
        for text in (
            "",
            *self.of_type(constants.LLAMA_TOKEN_TYPE_CONTROL, constants.LLAMA_TOKEN_TYPE_UNKNOWN),
        ):
            ids.pop(text, None)
        return ids

    def _find_role(self, role: str) -> int:
        for key in role_keys(role):
            if key in self._keys:
                token = self._keys.integer(key)
                if 0 <= token < len(self.texts):
                    return token
                _log.info("Ignoring %s = %d: there are %d tokens.", key, token, len(self.texts))
        for text in _ROLE_TEXTS.get(role, "").split():
            if text in self.ids:
                self.types[self.ids[text]] = constants.LLAMA_TOKEN_TYPE_CONTROL
                return self.ids[text]
        return -1

    def _find_wordpiece_roles(self) -> None:
        """CLS and SEP are its BOS and EOS, and files name either pair."""
        for role in ("unk", "pad"):
            if self.roles[role] < 0:
                self.roles[role] = self.ids.get(f"[{role.upper()}]", -1)
        for role, twin in (("cls", "bos"), ("sep", "eos")):
            found = (self.roles[role], self.ids.get(f"[{role.upper()}]", -1), self.roles[twin])
            self.roles[role] = self.roles[twin] = next((token for token in found if token >= 0), -1)
        # BERT's "[PAD]" is no padding of fill-in-the-middle, and so ends nothing.
        self.roles["fim_pad"] = -1

    def _default_roles(self, sentencepiece: bool) -> dict[str, int]:
        if sentencepiece:
            return _SENTENCEPIECE_ROLES
        return (
            {"bos": _FALCON_END, "eos": _FALCON_END} if self.ids.get("<|endoftext|>") == _FALCON_END else {}
        )

    def _find_endings(self) -> frozenset[int]:
        texts = {text for text in _ENDING_TEXTS.split() if text in self.ids}
        # In Gemma 4 this is an HTML tag.
        if "<|tool_response>" in texts:
            texts.discard("</s>")
        self.types[[self.ids[text] for text in texts]] = constants.LLAMA_TOKEN_TYPE_CONTROL
        endings = {self.ids[text] for text in texts} | {self.roles[role] for role in _ENDING_ROLES}
        # Our converter lists them all here, as GGUF has keys for only three.
        endings |= {token for token in self._keys.integers("eos_token_ids") if 0 <= token < len(self.texts)}
        # In formats such as gpt-oss's, "<|end|>" closes one message of a reply that goes on.
        if texts & {"<|call|>", "<|calls|>"} and texts & {"<|return|>", "<|flush|>"}:
            endings.discard(self.ids.get("<|end|>", -1))
        return frozenset(endings - {-1})

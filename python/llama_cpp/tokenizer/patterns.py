"""The published values of `tokenizer.ggml.pre`: how each cuts text into words before BPE.

This module is plain data. Patterns are in Oniguruma's syntax, spelled as `tokenizer.json` files spell them.
There, `ByteLevel` with `use_regex` stands for `GPT2`, and `Digits` for `DIGIT` or `DIGIT_RUN`.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    # Each pattern cuts the words that the one before it left. Matches and gaps both become words.
    splits: tuple[str, ...]
    # A word that is a token is taken whole, whatever the merges would make of it.
    ignore_merges: bool = False
    # What holds when the file has no `tokenizer.ggml.add_bos_token`.
    add_bos: bool = False


GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"
DIGIT_RUN = r"\p{N}+"

_UP_TO_3_DIGITS = r"\p{N}{1,3}"
_3_DIGITS = "[0-9][0-9][0-9]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _LEAD + r"\p{L}+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SPACES_TO_ONE_BREAK = r"\s*[\r\n]|\s+(?!\S)|\s+"
_CJK = "[一-龥\u3040-\u309f\u30a0-\u30ff]+"
_DEEPSEEK_CJK = "[一-龥\u0800-一가-\ud7ff]+"

# Escaped, because an editor that normalises Unicode would change some of these characters.
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102"
    "\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3"
    "\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06"
    "\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"
    "\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df"
    "\U0001e900-\U0001e943"
)


def _either(*alternatives: str) -> str:
    return "|".join(alternatives)


def _cased_words(ending: str = "", upper: str = _UPPER, lower: str = _LOWER) -> str:
    """Words that also end where a lower-case letter meets a capital."""
    return _either(f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}")


_LLAMA3 = _either(_CONTRACTION, _WORD, _UP_TO_3_DIGITS, _SIGNS, _SPACES)
_QWEN2 = _either(_CONTRACTION, _WORD, DIGIT, _SIGNS, _SPACES)
_QWEN35 = _either(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES)
_TEKKEN = _either(_cased_words(), DIGIT, _SIGNS_AND_SLASHES, _SPACES)
_GPT4O = _either(_cased_words(_CONTRACTION + "?"), _UP_TO_3_DIGITS, _SIGNS_AND_SLASHES, _SPACES)
_BLOOM = r" ?[^(\s|[.,!?…。，、।۔،])]+"
_DEEPSEEK_V3 = _either(
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
    "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+",
    " ?[\\p{P}\\p{S}]+[\r\n]*",
    "\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
_DEEPSEEK_LLM = (
    "[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+",
    r"\s+$",
    _DEEPSEEK_CJK,
    DIGIT_RUN,
)
_KIMI_K2 = _either(
    r"[\p{Han}]+",
    _cased_words(_CONTRACTION + "?", _UPPER[:-1] + r"&&[^\p{Han}]]", _LOWER[:-1] + r"&&[^\p{Han}]]"),
    _UP_TO_3_DIGITS,
    _SIGNS,
    _SPACES,
)
_JAIS2 = _either(
    _CONTRACTION,
    _WORD,
    _UP_TO_3_DIGITS,
    _SIGNS,
    r"\s*[\r\n]+",
    *(rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2")),
    r"\s{1}",
)
_BAILING = _either(
    "'(?i:[sdmt]|ll|ve|re)", _LEAD + r"+\p{L}+", DIGIT, r" ?[^\s\p{L}\p{N}]++[\r\n]*", _SPACES_TO_ONE_BREAK
)
_SEED_CODER = _either(_CONTRACTION, _WORD, r"\p{N}{1}", r" ?[^\s\p{L}\p{N}\r\n]+", _SPACES)
_EXAONE_MOE = _either(
    _CONTRACTION,
    _LEAD + r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+",
    DIGIT,
    r" ?[^\s\p{L}\p{N}]+[\r\n/]?",
    _SPACES_TO_ONE_BREAK,
)
_YOUTU = (
    _either("[가-힣ㄱ-ㆎ]+", "[！…“”‘’—：；，、-〿︰-﹏]+", "[ㄅ-ㄯ]+", _CJK),
    _either(_cased_words(_CONTRACTION + "?"), DIGIT, _SIGNS_AND_SLASHES, _SPACES),
)
_CHAMELEON = (
    "<sentinel:[0-9]+>",
    "(IMGIMG)((A|B|C|D|E|F|G|H|I){1,4})Z",
    r"([\t\n]|    |  )",
    DIGIT,
    r"[\p{P}!-/:-@\[-`{-~]",
    GPT2,
)

# The first name of a row is the usual one, and so the one to write into a new file.
_ROWS = {
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizer(
        (_LLAMA3,), ignore_merges=True, add_bos=True
    ),
    "smaug-bpe dbrx chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "glm4 glm5": PreTokenizer((_LLAMA3,), ignore_merges=True),
    "gpt-2 mpt olmo jais phi-2 trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert "
    "roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": PreTokenizer((GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((DIGIT, GPT2)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan solar-open grok-2 kormo f2llmv2": PreTokenizer(
        (_QWEN2,)
    ),
    "qwen35": PreTokenizer((_QWEN35,)),
    "tekken pixtral": PreTokenizer((_TEKKEN,), ignore_merges=True, add_bos=True),
    "gpt-4o llama4 minimax-m2 kanana2 talkie": PreTokenizer((_GPT4O,)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer(("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer((_UP_TO_3_DIGITS, _CJK, _DEEPSEEK_V3)),
    "falcon": PreTokenizer((r"[\p{P}\$\+<=>\^~\|`]+", GPT2, _3_DIGITS)),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, DIGIT)),
    "kimi-k2": PreTokenizer((_KIMI_K2,)),
    "jais-2": PreTokenizer((_JAIS2,)),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_BAILING,)),
    "seed-coder": PreTokenizer((_SEED_CODER,)),
    "exaone-moe": PreTokenizer((_EXAONE_MOE,)),
    "youtu": PreTokenizer(_YOUTU, ignore_merges=True),
    "chameleon": PreTokenizer(_CHAMELEON, add_bos=True),
    "minicpm5": PreTokenizer(
        (_UP_TO_3_DIGITS, _either(_CONTRACTION, _WORD, DIGIT_RUN, _SIGNS, _SPACES)), ignore_merges=True
    ),
    "default": PreTokenizer((r"[\p{P}\$\+<=>\^~\|]+", GPT2, DIGIT_RUN, _3_DIGITS)),
}

PRE_TOKENIZERS: dict[str, PreTokenizer] = {
    name: row for names, row in _ROWS.items() for name in names.split()
}

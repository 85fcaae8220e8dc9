import copy
import itertools
import json
import pickle
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from gguf import TokenType as Kind

from grammar_support import accepts, has, members, random_texts
from llama_cpp import Context, Grammar, GrammarError, Model, TokenDataArray
from tiny_models import write_llama
from vocab_files import open_vocabulary


@pytest.fixture(scope="module")
def vocabulary(tiny_gguf):
    return open_vocabulary(tiny_gguf)


@pytest.fixture(scope="module")
def model(tiny_gguf):
    with Model(tiny_gguf) as model:
        yield model


@pytest.fixture(scope="module")
def sentencepiece(shared_data):
    return open_vocabulary(shared_data / "vocab" / "ggml-vocab-llama-spm.gguf")


@pytest.mark.parametrize(
    "pattern",
    [
        r"\d{3}-\d{2,4}",
        r"^(yes|no|maybe)\.?$",
        r"(?i)stra[s-ß]e|(?-i:x)K",
        r"\w\W\s\S\D[^\w\s]",
        r"(?a)\w[^\W]\S",
        r"(?s).{3}",
        r"(?x) a / b  # a comment",
        r"[[:a][a&&b]a{,2}?\<\Z",
        r"(^a|\Ab)(?P<name>c$|d)",
        "",
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_generations_match_the_regex(model, pattern):
    grammar = Grammar.from_regex(pattern)
    for seed in range(8):
        text = model.generate("a", grammar=grammar, seed=seed, temperature=2.0, top_k=0)
        assert text.finish_reason == "stop" and re.fullmatch(pattern, text)


def random_regex(rng, depth):
    if not depth:
        return rng.choice(["a", "b", "É", ".", "[ab]", "[^a]", r"\w", r"\W", r"\s", "[^é]", ""])
    left, right = random_regex(rng, depth - 1), random_regex(rng, rng.randrange(depth))
    forms = [left + right, left + right, f"({left}|{right})", f"(?i:{left})", f"(?s:{left})", f"(?a:{left})"]
    return rng.choice([*forms, *(f"(?:{left}){mark}" for mark in ("*", "+?", "?", "{2}"))])


def test_a_random_regex_accepts_what_re_does(vocabulary):
    texts = ["".join(letters) for n in range(3) for letters in itertools.product("aBé\n", repeat=n)]
    rng = random.Random(0)
    for pattern in (random_regex(rng, 3) for _ in range(15)):
        grammar = Grammar.from_regex(pattern)
        found = [text for text in texts if accepts(grammar, vocabulary, text)]
        assert found == [text for text in texts if re.fullmatch(pattern, text)], pattern


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("a(?=b)", "lookahead"),
        ("(?<!a)b", "lookbehind"),
        (r"(a)\1", "backreference"),
        (r"\ba", "word boundary"),
        ("a*+a", "possessive"),
        ("(?>a)", "atomic"),
        ("(a)?(?(1)b)", "conditional"),
        ("a^b", "anchor (^)"),
        ("(a$)*", "anchor ($)"),
        (r"\p{L}", r"bad escape \p"),
        ("(a", "missing )"),
        ("a{100001}", "limit is 100,000"),
        ("a?" * 2_001, "limit is 2,000"),
        ("(" * 3_000 + ")" * 3_000, "limit of 32"),
    ],
    ids=lambda value: value[:20],
)
def test_a_regex_feature_that_is_lacking_is_named(pattern, message):
    with pytest.raises(GrammarError, match=re.escape(message)):
        Grammar.from_regex(pattern)


def is_arithmetic(text):
    term = r"(?:[a-z][a-z0-9_]*|[0-9]+)[ \t\n]*"
    expression = rf"{term}(?:[-+*/]{term})*"
    n_groups = 1
    while n_groups:
        text, n_groups = re.subn(rf"\([ \t\n]*{expression}\)", "0 ", text)
    return re.fullmatch(rf"(?:{expression}=[ \t\n]*{term}\n)+", text)


MOVE = r"(?:(?:[a-h]x)?[a-h][1-8](?:=[NBKQR])?|[NBKQR][a-h]?[1-8]?x?[a-h][1-8]|O-O(?:-O)?)[+#]?"
JAPANESE = "[\u3041-\u309f\u30a1-\u30ff\u3001-\u303e\u4e00-\u9fff]+"
CHECKS = {
    "arithmetic": is_arithmetic,
    "chess": re.compile(rf"1\. {MOVE} {MOVE}\n(?:[1-9]\d?\. {MOVE} {MOVE}\n)+").fullmatch,
    "japanese": re.compile(rf"{JAPANESE}(?:[ \t\n]{JAPANESE})*").fullmatch,
    "json": lambda text: isinstance(json.loads(text), dict),
    "list": re.compile("(?:- [^\r\n\x0b\x0c\x85\u2028\u2029]+\n)+").fullmatch,
}


@pytest.mark.parametrize("name", CHECKS)
def test_llama_cpps_grammars_constrain(shared_data, model, name):
    grammar = Grammar.from_gbnf((shared_data / "grammars" / f"{name}.gbnf").read_text("utf-8"))
    bias = dict.fromkeys(model.tokenize('"}]=)\n'), 3.0) | {model.token_eos: 6.0}
    texts = [model.generate("a", grammar=grammar, seed=seed, logit_bias=bias) for seed in range(8)]
    finished = [text for text in texts if text.finish_reason == "stop"]
    assert len(finished) >= 5
    for text in finished:
        assert CHECKS[name](text), text


def test_the_gems_loop(model):
    pattern = r"[a-c]{3}=\d{2}"
    grammar, context = Grammar.from_regex(pattern), Context(model)
    tokens, written = model.tokenize("Go"), []
    context.eval(tokens, 0)
    while not written or not model.token_is_eog(written[-1]):
        candidates = TokenDataArray.from_logits(context.logits)
        context.sample_grammar(candidates, grammar=grammar)
        with pytest.raises(GrammarError, match=r"\('!'\) does not fit"):
            context.grammar_accept_token(grammar=grammar, token=model.tokenize("!")[0])
        token = context.sample_token_greedy(candidates)
        context.grammar_accept_token(grammar=grammar, token=token)
        context.eval([token], len(tokens) + len(written))
        written.append(token)
    text = model.detokenize(written)
    assert re.fullmatch(pattern, text)
    # Neither `generate` nor a copy is where the loop has left the grammar.
    for other in (grammar, copy.copy(grammar)):
        assert model.generate("Go", grammar=other, temperature=0) == text


def test_a_grammar_serves_many_threads_and_pickles(model):
    grammar = Grammar.from_gbnf('root ::= "(" root ")" | [a-z]{4} <|im_start|>?')

    def generate(seed, grammar=grammar):
        return model.generate("a", grammar=grammar, seed=seed)

    with ThreadPoolExecutor(8) as threads:
        texts = list(threads.map(generate, range(16)))
    assert texts == [generate(seed, pickle.loads(pickle.dumps(grammar))) for seed in range(16)]
    assert len(set(texts)) > 8


def test_every_ending_token_may_end_a_text_and_control_tokens_are_not_text(vocabulary):
    matcher = Grammar.from_regex("(?s).+")._matcher(vocabulary)
    assert len(vocabulary.eog) == 2
    assert not {0, 1, 2} & set(members(matcher.allowed([])))
    after = set(members(matcher.allowed(vocabulary.encode("a"))))
    assert after & {0, 1, 2} == vocabulary.eog and max(after) < vocabulary.n_vocab
    assert set(members(matcher.allowed([*vocabulary.encode("a"), vocabulary.eos]))) == vocabulary.eog


def test_a_matcher_recovers_from_ctrl_c_and_steps_back(vocabulary):
    class Interrupting(list):
        def __getitem__(self, index):
            if index == 2:
                raise KeyboardInterrupt
            return super().__getitem__(index)

    matcher = Grammar.from_regex("abcd|abxy")._matcher(vocabulary)
    with pytest.raises(KeyboardInterrupt):
        matcher.allowed(Interrupting(vocabulary.encode("abc")))
    for text, following in [("abc", "d"), ("abc", "d"), ("abx", "y"), ("a", "b"), ("", "a"), ("ab", "cx")]:
        assert members(matcher.allowed(vocabulary.encode(text))) == vocabulary.encode(following)


def test_padding_is_never_allowed_and_added_tokens_are_text(tmp_path):
    def add(writer, tensors):
        keys = writer.kv_data[0]
        keys["tokenizer.ggml.tokens"].value += ["<tool_call>", "[PAD273]", "[PAD274]", "a" * 2000]
        keys["tokenizer.ggml.token_type"].value += [Kind.USER_DEFINED, Kind.UNUSED, Kind.UNUSED, Kind.NORMAL]

    vocabulary = open_vocabulary(write_llama(tmp_path / "padded.gguf", edit=add))
    assert max(members(Grammar.from_regex(".+")._matcher(vocabulary).allowed([]))) == 272
    for gbnf in ('root ::= "<tool_call>"', "root ::= <tool_call>"):
        assert accepts(Grammar.from_gbnf(gbnf), vocabulary, [272])


@pytest.mark.parametrize("trim_space", [False, True])
@pytest.mark.parametrize("pattern", ["(the|then) end", " +a", "[a-z]{0,3}"])
def test_the_space_that_opens_a_reply(sentencepiece, pattern, trim_space):
    import regex

    def text(tokens):
        joined = b"".join(map(sentencepiece.token_bytes, tokens)).decode(errors="replace")
        return joined.removeprefix(" ") if trim_space else joined

    matcher = Grammar.from_regex(pattern)._matcher(sentencepiece, trim_space=trim_space)
    fits = regex.compile(pattern).fullmatch
    some = [*range(3, 1500), sentencepiece.token_id("▁")]
    first = [token for token in some if fits(text([token]), partial=True)]
    assert [token for token in some if has(matcher.allowed([]), token)] == first
    for opening in first[-2:]:
        mask = matcher.allowed([opening])
        assert [t for t in some if has(mask, t)] == [
            t for t in some if fits(text([opening, t]), partial=True)
        ]


def test_lark_names_control_tokens(vocabulary):
    grammar = Grammar._from_lark('start: <|im_start|> %json {"const": 1} <[1]>')
    assert accepts(grammar, vocabulary, [1, *vocabulary.encode("1"), 1])
    assert random_texts(grammar, vocabulary, 1) == ["1"]


@pytest.mark.parametrize("name", ["llama-spm", "mpt"])
def test_all_token_bytes(shared_data, name):
    vocabulary = open_vocabulary(shared_data / "vocab" / f"ggml-vocab-{name}.gguf")
    assert vocabulary.all_token_bytes() == list(map(vocabulary.token_bytes, range(vocabulary.n_vocab)))


def test_llguidance_is_imported_on_first_use_and_its_lack_is_explained():
    program = """
import sys, llama_cpp
assert not {"llguidance", "pydantic"} & set(sys.modules)
sys.modules["llguidance"] = None
llama_cpp.Grammar.from_regex("a")
"""
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert re.search(r"GrammarError: .*llama-cpp-native\[grammar\]", errors)


@pytest.mark.parametrize("keyword", ["grammar", "json_schema"])
@pytest.mark.parametrize("path", ["/path/x.gbnf", "s.json", "C:\\my grammars\\list", "~/g"])
def test_a_path_in_place_of_a_text_is_explained(model, keyword, path):
    with pytest.raises(GrammarError, match="file's name, but its text is wanted"):
        model.generate("a", **{keyword: path})

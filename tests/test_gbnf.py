import random
import re

import pytest

from grammar_support import accepts, has, members
from llama_cpp import (
    LLAMA_GRETYPE_ALT,
    LLAMA_GRETYPE_CHAR,
    LLAMA_GRETYPE_CHAR_ALT,
    LLAMA_GRETYPE_CHAR_ANY,
    LLAMA_GRETYPE_CHAR_NOT,
    LLAMA_GRETYPE_CHAR_RNG_UPPER,
    LLAMA_GRETYPE_END,
    LLAMA_GRETYPE_RULE_REF,
    Grammar,
    GrammarElement,
    GrammarError,
)
from vocab_files import open_vocabulary


@pytest.fixture(scope="module")
def vocabulary(tiny_gguf):
    return open_vocabulary(tiny_gguf)


# "er" and "re" are tokens too, and the last two letters share their first byte.
LETTERS = "eréè"
LONGEST = 4
NAMES = ["root", "a", "b"]


def random_body(rng, depth):
    """A body's GBNF, and a function from the rules' short texts to its own."""
    kind = rng.choice(["text", "text", "class", "rule"] + ["series", "series", "choice", "repeat"] * depth)
    if kind == "text":
        text = "".join(rng.choices(LETTERS, [4, 4, 1, 1], k=rng.choice([0, 1, 1, 2, 2, 3])))
        return f'"{text}"', lambda known: {text}
    if kind == "class":
        some = set(rng.sample(LETTERS, rng.randint(1, 2)))
        negated = rng.random() < 0.2
        return (
            f"[{'^' * negated}{''.join(sorted(some))}]",
            lambda known: set(LETTERS) - some if negated else some,
        )
    if kind == "rule":
        name = rng.choice(NAMES)
        return name, lambda known: known[name]
    (left, left_texts), (right, right_texts) = random_body(rng, depth - 1), random_body(rng, depth - 1)
    if kind == "series":
        return f"{left} {right}", lambda known: joined(left_texts(known), right_texts(known))
    if kind == "choice":
        return f"({left} | {right})", lambda known: left_texts(known) | right_texts(known)
    mark, least, most = rng.choice(
        [
            ("*", 0, 9),
            ("+", 1, 9),
            ("?", 0, 1),
            ("{2}", 2, 2),
            ("{2,}", 2, 9),
            ("{0,2}", 0, 2),
            ("{1,3}", 1, 3),
        ]
    )

    def repeated(known):
        once, powers = left_texts(known), [{""}]
        while len(powers) <= min(most, LONGEST):
            powers.append(joined(powers[-1], once))
        return set().union(*powers[least:])

    return f"({left}){mark}", repeated


def joined(firsts, seconds):
    return {a + b for a in firsts for b in seconds if len(a) + len(b) <= LONGEST}


def random_grammar(seed):
    """GBNF, and all its texts of up to LONGEST letters, found by applying the rules until nothing is new."""
    rng = random.Random(seed)
    # The first alternative lets each rule end, and the last makes recursion common.
    options = {name: [random_body(rng, 2) for _ in range(3)] for name in NAMES}
    ends = {name: "".join(rng.choices(LETTERS, k=rng.randint(0, 2))) for name in NAMES}
    uses = {name: rng.choice(NAMES) for name in NAMES}
    gbnf = "\n".join(
        f'{name} ::= "{ends[name]}" | {first} | {before} {uses[name]} {after}'
        for name, ((first, _), (before, _), (after, _)) in options.items()
    )
    known, found = None, {name: set() for name in NAMES}
    while found != known:
        known = found
        found = {
            name: {ends[name]} | first(known) | joined(joined(before(known), known[uses[name]]), after(known))
            for name, ((_, first), (_, before), (_, after)) in options.items()
        }
    return gbnf, known["root"]


def short_texts(grammar, vocabulary):
    matcher = grammar._matcher(vocabulary)
    spellings = {letter: vocabulary.encode(letter) for letter in LETTERS}
    pairs = {pair: vocabulary.encode(pair)[0] for pair in ("er", "re")}
    masks = {}

    def visit(text, tokens):
        mask = masks[text] = matcher.allowed(tokens)
        for letter, spelling in spellings.items() if len(text) < LONGEST else ():
            if has(mask, spelling[0]) and all(
                has(matcher.allowed(tokens + spelling[:1]), t) for t in spelling[1:]
            ):
                visit(text + letter, tokens + spelling)
        for pair, token in pairs.items() if len(text) + 2 <= LONGEST else ():
            assert has(mask, token) == (text + pair in masks)

    visit("", [])
    return {text for text, mask in masks.items() if has(mask, vocabulary.eos)}


@pytest.mark.parametrize("seed", range(30))
def test_a_random_grammar_accepts_exactly_its_language(vocabulary, seed):
    gbnf, expected = random_grammar(seed)
    assert short_texts(Grammar.from_gbnf(gbnf), vocabulary) == expected, gbnf


@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        (r'root ::= "\x41\u00e9\U0001F600\t\r\n\\\"\[\]"', ['Aé😀\t\r\n\\"[]'], ["A"]),
        (r"root ::= [a\-c] [-x] [x-] [\]^] [^a-y]", ["-x-^z", "c-x]\n"], ["bx-^z", "ax-^b"]),
        ("root ::= .{2}", ["\n\n", "é😀"], ["a", "abc"]),
        (
            'root ::= "ab"{2,3} "c"{ 2 , } "d"{0} "e"{,1}',
            ["ababcc", "abababccce"],
            ["abcc", "ababc", "ababccd"],
        ),
        ('root ::= "a"+? "b"', ["b", "aab"], ["a"]),
        ('# one\nroot ::= # two\n "#" ( # three\n "a"\n "b" |\n "c" ) [#] # four', ["#ab#", "#c#"], ["#a#"]),
        ('\ufeffroot ::= a-1 |\r\n  "y"\r\n\r\na-1 ::= "x"\r\n', ["x", "y"], ["x\r"]),
        ('root ::= "a"\n  | b\nb ::= "b" |\nc ::= "c"', ["a", "b", ""], ["c"]),
        ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
        ("root ::=", [""], ["a"]),
        ('root ::= root "+" root | "1"', ["1", "1+1+1"], ["1+", "+1"]),
        ('root ::= a "x"\na ::= root "y" | ""', ["x", "xyx"], ["xy"]),
        ('start ::= "s"\nROOT ::= "R"\nroot ::= start ROOT', ["sR"], ["s"]),
        # A greedy lexer would take too much in each of these.
        ('root ::= word "a" | "(" root ")"\nword ::= [a-z]+', ["(bba)", "aa"], ["a", "(bb)"]),
        ('root ::= "abc" root | "a" root | "bd"', ["abd", "abcabd"], ["abc"]),
        ('root ::= "(" root ")" | "é"+ tail\ntail ::= "è" | "[" tail "]"', ["(ééè)"], ["éé"]),
    ],
)
def test_syntax(vocabulary, gbnf, good, bad):
    grammar = Grammar.from_gbnf(gbnf)
    assert [text for text in good + bad if accepts(grammar, vocabulary, text)] == good


def chain(length):
    return "root ::= r0\n" + "".join(f'r{i} ::= r{i + 1} "b"\n' for i in range(length)) + f'r{length} ::= "a"'


def test_a_long_chain_of_rules_does_not_overflow_the_stack(vocabulary):
    assert accepts(Grammar.from_gbnf(chain(4_000)), vocabulary, "a" + "b" * 4_000)


@pytest.mark.parametrize(
    ("gbnf", "message"),
    [
        (
            'root ::= a\n\na ::= "x" missing',
            "Line 3 of the grammar, in the rule 'a': the rule 'missing' is not",
        ),
        ('start ::= "a"', "no rule 'root'"),
        ("", "no rule 'root'"),
        ('root ::= "a" loop\nloop ::= loop "b"', "'loop' can never end"),
        ("root ::= root", "'root' can never end"),
        ('root = "a"', "expected '::='"),
        ('root ::= "a" b ::= "b"', "expected an item or the end of the line"),
        ('root ::= "a"\n"b"', "Line 2 of the grammar: expected a rule's name"),
        ('\r\nroot ::= "a\r\n\r\n', "Line 2 of the grammar, in the rule 'root': the \" is never closed"),
        ("root ::= [a-", "the [ is never closed"),
        ('root ::= ("a"\nb ::= "b"', "')' to close the group of line 1"),
        ('root ::= * "a"', "but found '* \"a\"'"),
        (r"root ::= [\d]", "expected an escape"),
        (r'root ::= "\U00110000"', "past the last character"),
        (r'root ::= "\ud800"', "matches no character"),
        ("root ::= []", "matches no character"),
        ("root ::= [z-a]", "runs backwards"),
        ('root ::= "a"{3,2}', "runs backwards"),
        ('root ::= "a"{x}', "expected a count"),
        ("root ::= <[x]>", "expected a token"),
        ('root ::= "a"{100001}', "limit of 100,000"),
        ("root ::= " + "(" * 5000, "limit of 32"),
        ('root ::= "a"' + "+" * 5000, "limit of 32"),
        ("#" * 1_000_001, "limit is 1,000,000"),
        ("root ::= " + " ".join(f"<[{i}]>" for i in range(257)), "limit is 256"),
        (chain(5_200), "over 5,000"),
        (chain(10_000), "limit is 10,000"),
    ],
    ids=lambda value: value[:30],
)
def test_errors_name_the_cause(gbnf, message, capfd):
    with pytest.raises(GrammarError, match=re.escape(message)):
        Grammar.from_gbnf(gbnf)
    assert capfd.readouterr() == ("", "")


def test_token_references(vocabulary):
    start, x, y = vocabulary.token_id("<|im_start|>"), *vocabulary.encode("xy")
    grammar = Grammar.from_gbnf(f'root ::= <|im_start|> !<[{x}]>* <[{x}]> "y"+ | !<[{y}]> <[{y}]>')
    assert accepts(grammar, vocabulary, [start, y, start, x, y, y])
    # The first token fits both alternatives.
    assert accepts(grammar, vocabulary, [start, y])
    assert not accepts(grammar, vocabulary, [start, x, x, y])
    assert not accepts(grammar, vocabulary, "<|im_start|>xy")
    everything_else = set(range(vocabulary.n_vocab)) - vocabulary.eog - {y}
    assert set(members(grammar._matcher(vocabulary).allowed([]))) == everything_else


def test_an_ending_token_is_allowed_only_where_it_ends_the_text(vocabulary):
    matcher = Grammar.from_gbnf('root ::= "a" <|im_end|> | <|im_end|> "b" | "c"')._matcher(vocabulary)
    assert members(matcher.allowed([])) == vocabulary.encode("ac")
    assert members(matcher.allowed(vocabulary.encode("a"))) == [vocabulary.token_id("<|im_end|>")]


@pytest.mark.parametrize("token", ["<think>", "<[9999]>"])
def test_a_token_that_the_model_lacks_is_named(vocabulary, token):
    with pytest.raises(GrammarError, match=re.escape(token)):
        Grammar.from_gbnf(f"root ::= {token}")._matcher(vocabulary)


LONG_STRING = '{"a": "' + "Some words, and then more of them. " * 60 + '"}'


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("arithmetic", ["a+1=2\n", "a=b\nc=d\n", "(a1 )\n*2= 3\n\n"], ["a+1=2", "a+=2\n"]),
        ("chess", ["1. e4 e5\n2. Nf3 O-O-O#\n"], ["1. e4 e5\n", "1. e9 e5\n2. a3 a6\n"]),
        ("japanese", ["こんにちは 世界"], ["こんにちは ", "hello"]),
        ("json", ['{"a": [1.5e3, "\\u00e9", {}],\n  "b": null}', LONG_STRING], ["[]", '{"a": 01}', "{  }"]),
        ("list", ["- a\n- - b\n"], ["- a", "- \n", "- a\u2028\n"]),
    ],
)
def test_llama_cpps_grammars_on_a_large_vocabulary(shared_data, large_vocabulary, name, good, bad):
    grammar = Grammar.from_gbnf((shared_data / "grammars" / f"{name}.gbnf").read_text("utf-8"))
    assert [text for text in good + bad if accepts(grammar, large_vocabulary, text)] == good


@pytest.fixture(scope="module")
def large_vocabulary(shared_data):
    return open_vocabulary(shared_data / "vocab" / "ggml-vocab-deepseek-llm.gguf")


def test_rules_over_characters_fit_the_parsers_limits(large_vocabulary):
    # A "." may end the first part or go on with it, so the parser steps through each byte of each token.
    grammar = Grammar.from_gbnf('root ::= [^()]+ tail\ntail ::= "." | "(" tail ")"')
    assert accepts(grammar, large_vocabulary, "It goes on. And on((.))")


def elements(*pairs):
    return [GrammarElement(*pair) for pair in pairs]


def test_elements(vocabulary):
    digit = (
        (LLAMA_GRETYPE_CHAR, ord("0")),
        (LLAMA_GRETYPE_CHAR_RNG_UPPER, ord("9")),
        (LLAMA_GRETYPE_CHAR_ALT, 95),
    )
    rules = [
        elements(*digit, (LLAMA_GRETYPE_RULE_REF, 0), (LLAMA_GRETYPE_ALT,), (LLAMA_GRETYPE_END,)),
        elements(
            (LLAMA_GRETYPE_CHAR_NOT, ord("x")),
            (LLAMA_GRETYPE_CHAR_ALT, ord("y")),
            (LLAMA_GRETYPE_RULE_REF, 0),
            (LLAMA_GRETYPE_CHAR_ANY,),
            (),
        ),
    ]
    grammar = Grammar(rules=rules, start_rule_index=1)
    for text in ["a\n", "a1_9z", "z11", "x1z", "y1z", "aaz", "a"]:
        assert accepts(grammar, vocabulary, text) == bool(re.fullmatch(r"(?s)[^xy][0-9_]*.", text))


def test_an_element_has_the_gems_defaults_and_checks_what_is_set():
    element = GrammarElement()
    assert (element.type, element.value) == (LLAMA_GRETYPE_END, 0)
    element.type, element.value = 3, 97
    assert element == GrammarElement(type=LLAMA_GRETYPE_CHAR, value=97)
    with pytest.raises(ValueError, match="type must be one of"):
        element.type = 99
    with pytest.raises(TypeError, match="value must be an integer"):
        element.value = "a"
    with pytest.raises(TypeError, match="Did you mean 'value'"):
        element.valeu = 1


@pytest.mark.parametrize(
    ("rules", "start", "kind", "message"),
    [
        ([], 0, GrammarError, "no rules"),
        ('root ::= "a"', 0, TypeError, "from_gbnf"),
        ([[(3, 97)]], 0, TypeError, "rules[0][0] must be a GrammarElement"),
        ([elements(())], 1, ValueError, "start_rule_index"),
        ([elements((LLAMA_GRETYPE_RULE_REF, 4))], 0, GrammarError, "rules[0][0] uses rule 4"),
        ([elements((LLAMA_GRETYPE_RULE_REF, 0))], 0, GrammarError, "'0' can never end"),
        ([elements((LLAMA_GRETYPE_CHAR_ALT, 97))], 0, GrammarError, "LLAMA_GRETYPE_CHAR_ALT"),
        ([elements((LLAMA_GRETYPE_CHAR, 0x110000))], 0, GrammarError, "U+110000"),
        ([elements((), (LLAMA_GRETYPE_CHAR, 97))], 0, GrammarError, "goes on after"),
    ],
)
def test_bad_elements(rules, start, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        Grammar(rules, start)

"""A template that asks for endless time or memory is refused, and a long chat is not."""

import tracemalloc

import pytest
from jinja2 import Template

from llama_cpp import ChatTemplateError, Model
from llama_cpp.chat import budget
from llama_cpp.tokenizer import Vocabulary

BIG = "{% set s = 'a' * 1000000 %}"
DOUBLING = (
    "{% set ns = namespace(x=START) %}{% for i in range(99) %}{% set ns.x = STEP %}{% endfor %}{{ ns.x }}"
)


def doubling(start, step):
    return DOUBLING.replace("START", start).replace("STEP", step)


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'a' * 10**12 }}",
        "{{ 10**12 * [1] }}",
        "{{ 9**(9**9) }}",
        "{{ 'a' | center(10**12) }}",
        "{{ 'a'.zfill(10**12) }}",
        "{{ 'a\nb' | indent(10**12) }}",
        "{{ [[1]] | tojson(indent=10**12) }}",
        "{{ [1] | batch(10**12, 0) | list }}",
        "{{ '%9999999999d' % 1 }}",
        "{{ '%*d' | format(10**10, 1) }}",
        "{{ '{:{}}'.format(1, 10**10) }}",
        "{{ strftime_now('%999999999Y') }}",
        BIG + "{{ ('{0}' * 99999).format(s) }}",
        BIG + "{{ s.replace('a', s) }}",
        BIG + "{{ s | replace('', s) }}",
        BIG + "{{ s.join(s) }}",
        BIG + "{{ ('{0.x}' * 99999).format(namespace(x=s)) }}",
        "{{ '{0:{1.x}}'.format(1, namespace(x=10**10)) }}",
        "{{ '%0000000000000000000000009999999999d' % 1 }}",
        BIG + "{{ ([namespace(x=s)] * 99999) | join('', 'x') }}",
        BIG + "{{ s | replace(new=s, old='a') }}",
        BIG + "{{ s.encode().replace('a'.encode(), s.encode()) }}",
        BIG + "{{ s.strip('b' * 999999 + 'a') }}",
        BIG + "{{ range(999) | map('string') | join(s) }}",
        BIG + "{{ ([namespace(x=s)] * 99999) | map(attribute='x') | join }}",
        BIG + "{% set t %}{% for i in range(99999) %}{{ s }}{% endfor %}{% endset %}",
        "{% for i in range(99999) %}" + "a" * 9999 + "{% endfor %}",
        doubling("'a'", "ns.x + ns.x"),
        doubling("'a'", "ns.x ~ ns.x"),
        doubling("[]", "[ns.x, ns.x]"),
        doubling("{}", "dict(a=ns.x, b=ns.x)"),
        doubling("3", "ns.x * ns.x"),
    ],
    ids=lambda template: template[-50:],
)
def test_a_huge_value_is_refused_before_it_is_made(tiny_gguf, template):
    model = Model(tiny_gguf, vocab_only=True, chat_template=template)
    tracemalloc.start()
    try:
        with pytest.raises(ChatTemplateError, match="it makes a"):
            model.tokenize_chat("Hello")
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "template",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_endless_work_is_stopped(tiny_gguf, monkeypatch, template):
    monkeypatch.setattr(budget, "MAX_SECONDS", 0.05)
    with pytest.raises(ChatTemplateError, match="takes over"):
        Model(tiny_gguf, vocab_only=True, chat_template=template).tokenize_chat("Hello")


def test_a_sum_of_lists_is_stopped(tiny_gguf):
    model = Model(tiny_gguf, vocab_only=True, chat_template="{{ ([[1]] * 99999) | sum(start=[]) }}")
    with pytest.raises(ChatTemplateError, match="take too much memory"):
        model.tokenize_chat("Hello")


@pytest.mark.parametrize(
    "expression",
    [
        "'User: {}'.format(text)",
        "'**%s**' % text",
        "'Cutoff 20240101 %s' | format(text)",
        "'{0[role]:>9}'.format(messages[0])",
        "text | wordwrap(80)",
        "messages | join('-', attribute='role')",
        "[[1], [2]] | sum(start=[])",
    ],
)
def test_ordinary_work_gives_what_plain_jinja_does(tiny_gguf, expression):
    template = "{% set text = messages[0].content %}{{ " + expression + " }}"
    messages = [{"role": "user", "content": "call 5551234567 " * 5000}]
    model = Model(tiny_gguf, vocab_only=True, chat_template=template)
    assert model.tokenize_chat(messages) == model.tokenize(Template(template).render(messages=messages))


def test_a_huge_template_is_refused(tiny_gguf):
    with pytest.raises(ChatTemplateError, match="the limit is 262,144"):
        Model(tiny_gguf, vocab_only=True, chat_template="{{ 1 }}" * 10**5).tokenize_chat("Hello")


def test_every_published_template_renders_a_very_long_chat(tiny_gguf, shared_data, monkeypatch):
    messages = [{"role": role, "content": "word " * 20_000} for role in ["user", "assistant"] * 50 + ["user"]]
    monkeypatch.setattr(Vocabulary, "encode_parts", lambda self, parts: [])  # which would take far longer
    paths = list(shared_data.glob("templates/*.jinja"))
    assert paths
    for path in paths:
        model = Model(tiny_gguf, vocab_only=True, chat_template=path.read_text(encoding="utf-8"))
        assert len(model._loaded().chat_template.render(messages)) > 101 * 99_999, path.name

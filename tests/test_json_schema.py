import datetime
import enum
import json
import re
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from grammar_support import accepts, random_texts
from llama_cpp import Grammar, GrammarError, Model
from vocab_files import open_vocabulary


@pytest.fixture(scope="module")
def vocabulary(tiny_gguf):
    return open_vocabulary(tiny_gguf)


def record(required=True, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required else []}


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


WORD = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -5, "maximum": 120}
SCHEMAS = {
    "person": record(name=WORD, age=SMALL, alive={"type": "boolean"}),
    "optional": record(False, a=SMALL, b={"type": "null"}, c=WORD),
    "enum": {"enum": ["red", "gr\u00fcn", 'a"b\n\x01', 3, 2.5, None, [1, {"a": True}]]},
    "const": record(version={"const": 2}, shape={"const": {"w": [1, 2]}}),
    "lengths": {"type": "string", "minLength": 3, "maxLength": 5},
    "pattern": {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}\W$|^x[^\w\s]$"},
    "search": {"type": "string", "pattern": "a[bc]", "maxLength": 5},
    "formats": record(**{name: {"type": "string", "format": name} for name in ("date", "uuid", "ipv4")}),
    "fraction": {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
    "multiples": array({"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 900}, maxItems=3),
    "bounded": array(SMALL, minItems=2, maxItems=4),
    "tuple": {"type": "array", "prefixItems": [WORD, SMALL], "items": False, "minItems": 2},
    "union": {"anyOf": [SMALL, WORD, array({"type": ["boolean", "null"]}, maxItems=2)]},
    "tagged": {"oneOf": [record(kind={"const": "a"}, n=SMALL), record(kind={"enum": ["b", "c"]}), WORD]},
    "merged": {
        "allOf": [record(a=SMALL), record(a={"minimum": 100}, b={"type": "null"})],
        "maxProperties": 2,
    },
    "map": {"type": "object", "additionalProperties": SMALL, "minProperties": 1, "maxProperties": 2},
    "keys": {"type": "object", "patternProperties": {"^[a-c]$": SMALL, "^[x-z]$": {"type": "boolean"}}},
    "tree": record(value=SMALL, children=array({"$ref": "#"}, maxItems=1)),
    "references": {
        "$id": "urn:example:pair",
        "$defs": {"a/b": SMALL, "named": {"$anchor": "word", **WORD}},
        **record(first={"$ref": "#/$defs/a~1b", "minimum": 7}, second={"$ref": "#word"}),
    },
    "draft7": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"n": SMALL},
        **array([{"$ref": "#/definitions/n"}], additionalItems={"type": "null"}, maxItems=3),
    },
}


def validate(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_200_generations_under_20_schemas_are_valid(tiny_gguf):
    n_finished = {}
    with Model(tiny_gguf) as model:
        # A random model seldom closes a string or a number unless it is pushed.
        bias = dict.fromkeys([*model.tokenize('"}]'), model.token_eos], 3.0)
        for name, schema in SCHEMAS.items():
            results = [
                model.generate("JSON:", json_schema=schema, seed=seed, max_tokens=120, logit_bias=bias)
                for seed in range(10)
            ]
            finished = [result for result in results if result.finish_reason == "stop"]
            for result in finished:
                validate(result, schema)
            for result in results:
                assert result in finished or (result.finish_reason, len(result.tokens)) == ("length", 120)
            n_finished[name] = len(finished)
    assert len(n_finished) == 20
    assert min(n_finished.values()) >= 5 and sum(n_finished.values()) >= 180, n_finished


@pytest.mark.parametrize(
    "schema",
    [
        True,
        {"type": "number", "minimum": -1.25, "exclusiveMaximum": 95},
        {"type": "integer", "exclusiveMinimum": -1, "exclusiveMaximum": 1},
        {"type": "integer", "minimum": 2**53 - 9, "maximum": 2**63},
        {"type": "number", "multipleOf": 0.25},
        {
            "$schema": "http://json-schema.org/draft-04/schema#",
            "type": "integer",
            "minimum": 0,
            "maximum": 2,
            "exclusiveMaximum": True,
        },
        {**record(a=SMALL), "additionalProperties": {"type": "null"}},
        {"type": "object", "required": ["a"], "properties": {"b": SMALL}},
        {"type": "object", "patternProperties": {r"^\w$": SMALL}, "additionalProperties": {"type": "null"}},
        {
            "additionalProperties": False,
            "$ref": "#/$defs/o",
            "patternProperties": {"^a$": SMALL},
            "$defs": {"o": {"type": "object"}},
        },
        {**record(False, a=SMALL, b=SMALL), "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"type": "string", "format": "date", "pattern": "-02-2"},
        {
            "$id": "urn:a",
            "$ref": "urn:b",
            "$defs": {"n": WORD, "b": {"$id": "urn:b", "$ref": "#/$defs/n", "$defs": {"n": SMALL}}},
        },
    ],
)
def test_random_walks_are_valid(vocabulary, schema):
    texts = random_texts(Grammar.from_json_schema(schema), vocabulary, 12)
    assert texts
    for text in texts:
        validate(text, schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            record(a=array(SMALL)),
            ['{"a":[1,2]}', '{"a": [1, 2]}'],
            ['{"a":  []}', ' {"a":[]}', '{"a":[]} ', '{"a":[],"b":1}'],
        ),
        ({"type": "number", "exclusiveMaximum": 1}, ["0.9", "0.999", "-2"], ["1", "0.99999999999999999999"]),
        ({"type": "integer"}, ["0", "-7", "1" * 19], ["1" * 20, "1.5"]),
        ({"minimum": -0.95, "maximum": 2.75}, ["-0.9", "2.7", "2.75", "2", "0"], ["-0.96", "2.8"]),
        (
            {**record(a=SMALL), "additionalProperties": True},
            ['{"a":1,"b":"x"}'],
            ['{"a":1,"a":"x"}', '{"a":1,"\\u0061":"x"}'],
        ),
        (
            {"patternProperties": {"^a$": SMALL}, "additionalProperties": WORD},
            ['{"a":1,"b":"x"}'],
            ['{"a\\n":"x"}'],
        ),
        ({"pattern": r"^\w\W$"}, ['"a-"'], ['"é-"', '"aé"']),
        (
            {"format": "date"},
            ['"2024-02-29"', '"2000-02-29"'],
            ['"2023-02-29"', '"1900-02-29"', '"0000-01-01"'],
        ),
        ('\ufeff{"type": "null",\r\n "x-note": 1, "title": "t", "uniqueItems": false}', ["null"], ["1"]),
        (record(**{"not": SMALL, "$ref": SMALL}), ['{"not":1,"$ref":2}'], ["{}"]),
    ],
)
def test_edges(vocabulary, schema, good, bad):
    grammar = Grammar.from_json_schema(schema)
    assert [text for text in good + bad if accepts(grammar, vocabulary, text)] == good


def nested(depth):
    return array(nested(depth - 1)) if depth else {}


def circular():
    schema = {}
    schema["items"] = schema
    return schema


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (record(a=array(SMALL, uniqueItems=True)), "at '#/properties/a', has the keyword 'uniqueItems'"),
        *(({name: {}}, f"'{name}'") for name in ("not", "if", "contains", "dependentRequired", "x-guidance")),
        ({"propertyNames": {"maxLength": 2}}, "'propertyNames'"),
        ({"maxlength": 3}, "Did you mean 'maxLength'?"),
        ({"type": "string", "format": "colour"}, "'format' 'colour'"),
        ({"type": "integer", "format": "int32"}, "'format' 'int32'"),
        ({"pattern": "(?=a)b"}, "lookahead"),
        ({"type": "number", "multipleOf": 0.1}, "'multipleOf'"),
        ({"type": "object", "minProperties": 2}, "'minProperties'"),
        ({"oneOf": [SMALL, {"type": "number"}]}, "'oneOf' whose options 0 and 1"),
        ({"oneOf": [record(a=SMALL), record(False, b=SMALL)]}, "'oneOf'"),
        ({"oneOf": [{"const": 1}, {"const": 1.0}]}, "'oneOf'"),
        ({"$ref": "other.json#/a"}, "nothing is fetched"),
        ({"$ref": "#/$defs/missing"}, "points to nothing"),
        ({"anyOf": [{"$ref": "#"}, SMALL]}, "leads back to itself"),
        ({"type": "text"}, "'type': 'text'"),
        ({"type": "string", "required": True}, "'required': True"),
        ({"properties": {"a": "string"}}, "at '#/properties/a', has 'string'"),
        ({"minimum": float("nan")}, "a finite number"),
        ({"const": 2**53 + 1}, "limit of 15 digits"),
        (False, "no value fits"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ('{"type": ', "not valid JSON"),
        ({"enum": {1, 2}}, "holds a set"),
        (circular(), "Circular"),
        (nested(65), "limit of 64"),
        ("[" * 100_000, "limit of 64"),
        (array(SMALL, maxItems=4_001), "limit of 4,000"),
        (record(**{f"p{i}": True for i in range(1_001)}), "limit of 1,000"),
        ({**record(False, **{f"p{i}": True for i in range(65)}), "minProperties": 1}, "limit is 64"),
        ({"title": "x" * 1_000_000}, "limit of 1,000,000"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_named(schema, message, capfd):
    with pytest.raises(GrammarError, match=re.escape(message)):
        Grammar.from_json_schema(schema)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_a_step_that_takes_too_much_work_is_named(vocabulary, kind):
    assert accepts(Grammar.from_json_schema({"type": kind, "multipleOf": 9973}), vocabulary, "19946")
    with pytest.raises(GrammarError, match="'multipleOf', here 2147483647"):
        accepts(Grammar.from_json_schema({"type": kind, "multipleOf": 2**31 - 1}), vocabulary, "0")


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    colour: Colour | None = None


class Owner(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=8, description="First name")
    seen: datetime.datetime
    pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]] = pydantic.Field(
        min_length=1, max_length=2
    )


def test_a_pydantic_model_comes_back(tiny_gguf):
    with Model(tiny_gguf) as model:
        replies = [model.chat("Who?", json_schema=Owner, seed=seed, max_tokens=300) for seed in range(6)]
    owners = [Owner.model_validate_json(reply) for reply in replies]
    assert {type(pet) for owner in owners for pet in owner.pets} == {Cat, Dog}


def test_a_type_adapter_is_a_schema(tiny_gguf):
    adapter = pydantic.TypeAdapter(tuple[Cat, Colour])
    cat, _ = adapter.validate_json(Model(tiny_gguf).generate("Who?", json_schema=adapter, seed=0))
    assert cat.kind == "cat"


def test_an_instance_is_not_a_schema():
    with pytest.raises(TypeError, match="pydantic model class"):
        Grammar.from_json_schema(Cat(kind="cat", lives=9))


@pytest.mark.hub
def test_a_real_model_fills_in_a_schema(smol_gguf):
    with Model(smol_gguf) as model:
        city = record(capital={"type": "string"})
        reply = model.chat("What is the capital of France? Answer in JSON.", json_schema=city, temperature=0)
        assert json.loads(reply) == {"capital": "Paris"}
        for seed, name in enumerate(["person", "tagged", "bounded"]):
            validate(model.chat("Make up some JSON.", json_schema=SCHEMAS[name], seed=seed), SCHEMAS[name])

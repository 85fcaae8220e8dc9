"""Other projects' clients, against a server on the loopback."""

import re
from pathlib import Path

import numpy as np
import pydantic
import pytest

from llama_cpp import Model
from server_support import serving

pytestmark = [pytest.mark.clients, pytest.mark.hub, pytest.mark.filterwarnings("ignore:deprecated")]
openai = pytest.importorskip("openai")

ROOT = Path(__file__).parents[1]
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "smol", "temperature": 0, "max_tokens": 30}


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    age: int


@pytest.fixture(scope="module")
def model(smol_gguf):
    return Model(smol_gguf)


@pytest.fixture(scope="module")
def url(model):
    with serving(model, name="smol", api_key="key") as client:
        yield f"http://127.0.0.1:{client.port}/v1"


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(
        base_url=url, api_key="key", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


def test_openai_chats(client, model):
    expected = model.chat(FRANCE, temperature=0, max_tokens=30)
    reply = client.chat.completions.create(messages=FRANCE, logprobs=True, top_logprobs=3, **GREEDY)
    assert reply.choices[0].message.content == expected
    assert "Paris" in expected
    assert "".join(entry.top_logprobs[0].token for entry in reply.choices[0].logprobs.content) == expected
    with client.chat.completions.stream(
        messages=FRANCE, stream_options={"include_usage": True}, **GREEDY
    ) as stream:
        # `get_final_completion` raises for a reply that `max_tokens` cut.
        final = stream.until_done().current_completion_snapshot
    assert (final.choices[0].message.content, final.usage.total_tokens) == (
        expected,
        expected.usage["total_tokens"],
    )


def test_openai_completes_embeds_and_lists(client, model):
    reply = client.completions.create(prompt="The capital of France is", **GREEDY | {"max_tokens": 1})
    assert reply.choices[0].text == " Paris"
    plain = client.with_options()
    plain._strict_response_validation = False  # its own default, base64, is not in its schema
    vectors = [item.embedding for item in plain.embeddings.create(model="smol", input=["a", "b c"]).data]
    np.testing.assert_array_equal(np.float32(vectors), model.embed(["a", "b c"]))
    assert [each.id for each in client.models.list()] == [client.models.retrieve("smol").id]


def test_openai_parses_a_pydantic_model(client):
    messages = [{"role": "user", "content": "Extract as JSON: Jason is 25 years old."}]
    reply = client.chat.completions.parse(messages=messages, response_format=Person, **GREEDY)
    assert reply.choices[0].message.parsed == Person(name="Jason", age=25)


def test_openai_and_instructor_call_tools(smol_gguf):
    instructor = pytest.importorskip("instructor")
    messages = [{"role": "user", "content": "Jason is 25 years old."}]
    options = GREEDY | {"max_tokens": 80}
    with serving(Model(smol_gguf, chat_template=(ROOT / "examples/tools.jinja").read_text())) as server:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none")
        tools = {"tools": [openai.pydantic_function_tool(Person)], "tool_choice": "required"}
        tools["parallel_tool_calls"] = False
        with client.chat.completions.stream(messages=messages, **tools, **options) as stream:
            message = stream.get_final_completion().choices[0].message
        assert isinstance(message.tool_calls[0].function.parsed_arguments, Person)
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Saved."}
        assert client.chat.completions.create(messages=[*messages, message, result], **GREEDY).choices
        extractor = instructor.from_openai(client)
        assert isinstance(extractor.create(response_model=Person, messages=messages, **options), Person)


def test_openai_raises_its_own_errors(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError) as raised:
        client.completions.create(model="smol", prompt=[5] * 9000)
    assert raised.value.code == "context_length_exceeded"


def test_the_manuals_example_runs(url, capsys):
    page = (ROOT / "docs/server.md").read_text(encoding="utf-8")
    code = re.search(r"```python\n(from openai.*?)```", page, re.DOTALL)[1]
    code = code.replace("http://127.0.0.1:8080/v1", url).replace('"unused"', '"key"')
    exec(code.replace("stream=True", "stream=True, seed=1, max_tokens=9"), {})
    assert capsys.readouterr().out.strip()


QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a large Berlin", "Zürich"], "answer": 0},
    {"question": "One, two, three,", "choices": ["seven", "four, five"], "answer": 1},
    {"question": "The opposite of hot is", "choices": ["cold", "a teapot"], "answer": 1},
]


def test_lm_eval_scores_as_loglikelihood_does(url, model, tmp_path, monkeypatch):
    lm_eval = pytest.importorskip("lm_eval")
    import datasets
    from lm_eval.tasks import TaskManager

    monkeypatch.setenv("OPENAI_API_KEY", "key")
    task = {
        "task": "quiz",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(QUESTIONS)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    results = lm_eval.simple_evaluate(
        model="local-completions",
        model_args={"base_url": f"{url}/completions", "model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        batch_size=4,
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )
    n_right = 0
    for sample, question in zip(results["samples"]["quiz"], QUESTIONS, strict=True):
        expected = model.loglikelihood(question["question"], [f" {each}" for each in question["choices"]])
        assert sample["filtered_resps"] == [
            (pytest.approx(value, abs=1e-5), greedy) for value, greedy in expected
        ]
        n_right += np.argmax([value for value, _ in expected]) == question["answer"]
    assert results["results"]["quiz"]["acc,none"] == n_right / 3 == 2 / 3

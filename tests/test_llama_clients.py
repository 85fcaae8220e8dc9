"""The usual examples of libraries that were written for llama-cpp-python."""

import re
from typing import Literal

import pytest
from pydantic import BaseModel

from llama_cpp import Llama, Model
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

pytestmark = [pytest.mark.clients, pytest.mark.hub]

QUESTION = "The capital of France is"
JASON = [{"role": "user", "content": "Extract `Jason is 30 years old`"}]


class User(BaseModel):
    """A person and their age."""

    name: str
    age: int


class Weather(BaseModel):
    """Get the weather in a city."""

    city: Literal["Paris", "Rome"]


@pytest.fixture(scope="module")
def model(smol_gguf):
    return Model(smol_gguf)


@pytest.fixture(scope="module")
def llm(smol_gguf):
    draft = LlamaPromptLookupDecoding(num_pred_tokens=2)
    return Llama(str(smol_gguf), chat_format="chatml", n_ctx=2048, draft_model=draft, logits_all=True, seed=0)


def test_langchain_completes(smol_gguf, model):
    llms = pytest.importorskip("langchain_community.llms")
    with pytest.warns(RuntimeWarning, match="rope_freq_base"):
        llm = llms.LlamaCpp(
            model_path=str(smol_gguf), temperature=0, max_tokens=6, grammar='root ::= " Paris"'
        )
    assert llm.invoke(QUESTION) == " Paris"

    llm = llms.LlamaCpp(model_path=str(smol_gguf), temperature=0, max_tokens=6, rope_freq_base=0)
    expected = model.generate(QUESTION, max_tokens=6, temperature=0, repeat_penalty=1.1)
    assert llm.invoke(QUESTION) == "".join(llm.stream(QUESTION)) == expected
    assert llm.get_num_tokens(QUESTION) == 5


@pytest.mark.parametrize("chat_format", [None, "chatml-function-calling"])
def test_langchain_chats_and_streams_tool_calls(smol_gguf, chat_format):
    chat_models = pytest.importorskip("langchain_community.chat_models")
    settings = {
        "temperature": 0,
        "max_tokens": 40,
        "rope_freq_base": 0,
        "model_kwargs": {"chat_format": chat_format},
    }
    chat = chat_models.ChatLlamaCpp(model_path=str(smol_gguf), **settings)
    assert (
        "Paris"
        in chat.invoke(
            [("system", "Be brief."), ("human", "What is France's capital?")], max_tokens=12
        ).content
    )

    bound = chat.bind_tools([Weather], tool_choice={"type": "function", "function": {"name": "Weather"}})
    first, *rest = bound.stream("How is the weather in Paris?")
    for message in (sum(rest, first), bound.invoke("How is the weather in Paris?")):
        (call,) = message.tool_calls
        assert (call["name"], call["args"]["city"], len(call["id"])) == ("Weather", "Paris", 9)
    assert chat.with_structured_output(Weather).invoke("How is the weather in Paris?").city == "Paris"


def test_langchain_embeds(smol_gguf, model):
    embeddings = pytest.importorskip("langchain_community.embeddings")
    embedder, texts = embeddings.LlamaCppEmbeddings(model_path=str(smol_gguf)), [QUESTION, "A test."]
    expected = model.embed(texts, normalize=False).tolist()
    assert embedder.embed_documents(texts) == expected
    assert embedder.embed_query(QUESTION) == expected[0]


def test_llama_index(smol_gguf, model):
    integration = pytest.importorskip("llama_index.llms.llama_cpp")
    llm = integration.LlamaCPP(
        model_path=str(smol_gguf), temperature=0, max_new_tokens=6, context_window=3900
    )
    expected = model.generate(QUESTION, max_tokens=6, temperature=0)
    assert llm.complete(QUESTION).text == expected
    assert "".join(response.delta for response in llm.stream_complete(QUESTION)) == expected
    assert llm.metadata.context_window == 3900


@pytest.mark.parametrize("mode", ["JSON_SCHEMA", "TOOLS"])
def test_instructor(llm, mode):
    instructor = pytest.importorskip("instructor")
    create = instructor.patch(create=llm.create_chat_completion_openai_v1, mode=instructor.Mode[mode])
    user = create(messages=JASON, response_model=User, temperature=0, max_tokens=60)
    assert (user.name, user.age) == ("Jason", 30)


def test_instructor_streams(llm):
    instructor = pytest.importorskip("instructor")
    create = instructor.patch(create=llm.create_chat_completion_openai_v1, mode=instructor.Mode.JSON_SCHEMA)
    *_, user = create(
        messages=JASON, response_model=instructor.Partial[User], stream=True, temperature=0, max_tokens=60
    )
    assert (user.name, user.age) == ("Jason", 30)


def test_outlines(llm):
    outlines = pytest.importorskip("outlines")
    model = outlines.from_llamacpp(llm)
    assert model("Which is in France, Rome or Paris?", Literal["Rome", "Paris"]) in ("Rome", "Paris")
    assert Weather.model_validate_json(model("The weather in Paris?", Weather, max_tokens=40))
    digits = outlines.types.Regex("[0-9]{3}")
    assert re.fullmatch("[0-9]{3}", "".join(model.stream("Name a number.", digits)))

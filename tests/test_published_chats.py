"""Each family's kind of tokenizer and its chat template, from a checkpoint through to a tool's result."""

import functools
import json
import re
import subprocess
from typing import NamedTuple

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, trainers
from tokenizers import pre_tokenizers as pre
from transformers import GemmaTokenizer, PreTrainedTokenizerFast
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from agent_support import dictate, functions, tool
from hf_models import CORPUS, converted, edit_json, make_llama
from llama_cpp import Model
from test_architectures import STYLES
from test_tokenizer_references import atoms_for, run_peer
from vocab_files import ATOMS, open_vocabulary, random_texts

O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEXTS = CORPUS + random_texts(300, seed=99, atoms=[atom for atom in ATOMS if atom not in "🦙€"])


def byte_level(pattern, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    spell = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre.Sequence([pre.Split(Regex(pattern), "isolated"), spell])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        TEXTS, trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def gemma():
    tokenizer = Tokenizer(models.BPE())
    # As in Gemma, no token joins line breaks to other text.
    tokenizer.pre_tokenizer = pre.Split(Regex("\n+"), "isolated")
    first = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=650, special_tokens=first, show_progress=False)
    tokenizer.train_from_iterator([text.replace(" ", "▁") for text in TEXTS], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return GemmaTokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))


class Family(NamedTuple):
    make_tokenizer: object
    template: str
    ends: str  # the EOS first
    control: str
    visible: str
    thought_key: str
    calling: str
    answering: str


FAMILIES = {
    "gpt-oss": Family(
        functools.partial(byte_level, O200K, ignore_merges=True),
        "openai-gpt-oss-120b",
        "<|return|> <|endoftext|> <|call|>",
        "<|startoftext|> <|start|> <|end|> <|message|> <|channel|> <|constrain|>",
        "",
        "thinking",
        "<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.weather <|constrain|>json<|message|>{"city":"São Paulo"}<|call|>',
        "<|channel|>final<|message|>It is dry 🦙<|return|>",
    ),
    "qwen35": Family(
        functools.partial(byte_level, PRETOKENIZE_REGEX),
        "Qwen3.5-4B",
        "<|im_end|> <|endoftext|>",
        "<|im_start|>",
        "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
        "reasoning_content",
        "Look it up.\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nSão Paulo\n"
        "</parameter>\n</function>\n</tool_call><|im_end|>",
        "Done.\n</think>\n\nIt is dry 🦙<|im_end|>",
    ),
    "gemma4-moe": Family(
        gemma,
        "google-gemma-4-31B-it",
        "<eos> <turn|> <|tool_response>",
        '<|turn> <|"|> <|channel> <channel|> <|tool_call> <tool_call|> <tool_response|> '
        "<|tool> <tool|> <|think|>",
        "",
        "reasoning",
        '<|channel>thought\nLook it up.\n<channel|><|tool_call>call:weather{city:<|"|>São Paulo<|"|>}'
        "<tool_call|><|tool_response>",
        "It is dry 🦙<turn|>",
    ),
}
FAMILIES["qwen35moe"] = FAMILIES["qwen35"]


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, tmp_path_factory):
    family = FAMILIES[request.param]
    folder = make_llama(
        tmp_path_factory.mktemp("saved") / "model",
        **STYLES[request.param] | {"vocab_size": 700, "max_position_embeddings": 4096},
    )
    tokenizer = family.make_tokenizer()
    tokenizer.add_tokens(f"{family.ends} {family.control}".split(), special_tokens=True)
    tokenizer.add_tokens(family.visible.split())
    tokenizer.eos_token = family.ends.split()[0]
    tokenizer.save_pretrained(folder)
    edit_json(
        folder / "generation_config.json", eos_token_id=tokenizer.convert_tokens_to_ids(family.ends.split())
    )
    return family, tokenizer, converted(folder)


def test_texts_give_the_tokens_of_transformers(case):
    family, tokenizer, path = case
    texts = random_texts(200, atoms=[*ATOMS, *family.control.split(), *family.visible.split(), "<0x41>"])
    vocabulary = open_vocabulary(path)
    for index, text in enumerate(texts):
        expected = tokenizer.encode(text, add_special_tokens=False)
        assert vocabulary.encode(text, special=True) == expected, text
        assert vocabulary.decode(expected, special=True) == text
        if index < 20:  # the first calls load only the merges that they need
            assert open_vocabulary(path).encode(text, special=True) == expected, text
    assert set(map(vocabulary.text, vocabulary.eog)) == set(family.ends.split())


@pytest.mark.peer
def test_llama_cpp_cuts_texts_alike(case, peer):
    family, _, path = case
    text = family.control.split()[0].join(
        random_texts(100, atoms=atoms_for("gpt-4o" if "oss" in family.template else ""))
    )
    assert open_vocabulary(path).encode_prompt(text) == run_peer(peer, path, text)[0]


@pytest.mark.peer
def test_llama_cpp_names_the_same_kind_of_vocabulary(case, peer):
    path = case[2]
    command = [peer("llama-tokenize"), "-m", path, "-p", "a"]
    log = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stderr
    (kind,) = set(re.findall(rb"vocab type += (\w+)", log))
    assert open_vocabulary(path).vocab_type.name == f"LLAMA_VOCAB_TYPE_{kind.decode()}"


def test_a_thought_a_call_and_an_answer(case, shared_data, monkeypatch):
    family, tokenizer, path = case
    template = (shared_data / "templates" / f"{family.template}.jinja").read_text(encoding="utf-8")
    messages = [{"role": "user", "content": "Rain?"}]
    tools, variables = [tool("weather", {"city": {"type": "string"}}, ["city"])], {"enable_thinking": True}
    options = {"tools": tools, "chat_template_kwargs": variables}
    with Model(path, chat_template=template) as model:
        dictate(monkeypatch, tokenizer.encode(family.calling, add_special_tokens=False))
        reply = model.chat(messages, **options)
        assert (reply, reply.reasoning, reply.finish_reason) == ("", "Look it up.", "tool_calls")
        assert functions(reply.tool_calls) == [{"name": "weather", "arguments": {"city": "São Paulo"}}]

        result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "dry"}
        turn = {
            "role": "assistant",
            "content": "",
            family.thought_key: "Look it up.",
            "tool_calls": reply.tool_calls,
        }
        expected = tokenizer.apply_chat_template(
            [*messages, turn, result],
            tools,
            chat_template=template,
            add_generation_prompt=True,
            return_dict=False,
            **variables,
        )
        messages += [reply.message, result]
        assert model.tokenize_chat(messages, **options) == expected
        dictate(monkeypatch, tokenizer.encode(family.answering, add_special_tokens=False))
        reply = model.chat(messages, **options)
        assert (reply, reply.finish_reason) == ("It is dry 🦙", "stop")

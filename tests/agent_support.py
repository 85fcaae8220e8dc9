"""Tiny models whose vocabularies hold the markers of every syntax, and replies to put in their mouths."""

import gguf
import numpy as np
from transformers import PreTrainedTokenizerFast

from llama_cpp import LlamaError, Model
from llama_cpp.sampling import Sampling
from tiny_models import write_llama
from vocab_files import bpe_keys, reference_bpe

ENDS = ["<s>", "</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<｜end▁of▁sentence｜>", "<turn|>"]
_MARKERS = """
    <|im_start|> <think> </think> <tool_call> </tool_call> <|start_header_id|> <|end_header_id|>
    <|python_tag|> [INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS] <｜User｜> <｜Assistant｜>
    <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>
    <|turn> <|"|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|>
    <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|> <|return|>
"""
MARKERS = _MARKERS.split()
KINDS = ["control", "user-defined", "plain"]


def tool(name, properties, required=(), **keywords):
    parameters = {"type": "object", "properties": properties, "required": list(required), **keywords}
    return {"type": "function", "function": {"name": name, "description": "Où <b>", "parameters": parameters}}


def call(name, arguments, id="abcDEF123"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def functions(calls):
    return [each["function"] for each in calls]


class Voice:
    """A vocabulary that has the markers as one kind of token, with a random model that speaks it."""

    def __init__(self, folder, kind):
        self.kind = kind
        self.control = ENDS + MARKERS * (kind == "control")
        self.tokenizer = reference_bpe(self.control, MARKERS * (kind == "user-defined"))
        self.theirs = PreTrainedTokenizerFast(
            tokenizer_object=self.tokenizer, bos_token="<s>", eos_token="</s>"
        )
        self.added = self.tokenizer.get_added_tokens_decoder()
        self.id = self.tokenizer.token_to_id
        keys = bpe_keys(self.tokenizer, bos_token_id=self.id("<s>"), eos_token_id=self.id("</s>"))

        def edit(writer, tensors):
            for name, value in keys.items():
                key = f"tokenizer.ggml.{name}"
                writer.kv_data[0].pop(key, None)
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
            table = np.random.default_rng(0).standard_normal((len(keys["tokens"]), 32), np.float32)
            tensors["token_embd.weight"] = table / 8, gguf.GGMLQuantizationType.F32

        sizes = {"n_embd": 32, "n_ff": 32, "n_layer": 1, "n_head": 1, "n_head_kv": 1, "n_ctx_train": 8192}
        self.path = write_llama(folder / f"{kind}.gguf", tied=True, edit=edit, **sizes)
        self._models = {}

    def model(self, template):
        if template not in self._models:
            self._models[template] = Model(self.path, chat_template=template, n_threads=1)
        return self._models[template]

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def cut(self, text, seed):
        """Tokens for `text` that end at random places. A marker that is one token stays one."""
        rng, tokens = np.random.default_rng(seed), []
        whole = self.tokenizer.encode(text)
        start = 0
        marks = [(t, span) for t, span in zip(whole.ids, whole.offsets, strict=True) if t in self.added]
        for token, (end, after) in [*marks, (None, (len(text), None))]:
            while start < end:
                stop = min(end, start + int(rng.choice([1, 2, 5, 40])))
                tokens += self.encode(text[start:stop])
                start = stop
            tokens += [] if token is None else [token]
            start = after
        return tokens


class Forbidden(LlamaError):
    """A grammar did not allow the token that was dictated."""


def dictate(monkeypatch, tokens):
    """Make every generation draw `tokens`, whatever the logits."""

    class Dictated:
        def sample(self, logits, recent, index, allowed=None):
            token = tokens[index]
            if allowed is not None and not allowed[token // 32] >> token % 32 & 1:
                raise Forbidden(f"token {index} of {len(tokens)}")
            return token

    monkeypatch.setattr(Sampling, "make_sampler", lambda self: Dictated())

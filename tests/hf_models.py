"""Tiny random models saved by transformers, with tokenizers trained on the spot. No network is needed."""

import functools
import json
import re
from pathlib import Path

from llama_cpp.convert import convert
from vocab_files import train_sentencepiece

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INSTRUCT = (
    "{{ bos_token }}{% for message in messages %}{% if message['role'] == 'assistant' %}"
    "{{ message['content'] }}{{ eos_token }}{% else %}[INST] {{ message['content'] }} [/INST]{% endif %}"
    "{% endfor %}"
)
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
F32_CACHE = {"type_k": 0, "type_v": 0}
CORPUS = [
    "The capital of France is Paris, and the capital of Italy is Rome.",
    "Name three rivers: the Nile, the Amazon and the Danube.",
    "It's 2024, and we've counted 1234567 stars; they'll be there in 100 years.",
    "def main():\n    for i in range(10):\n        print(i * 2)\n\n    return 0\n",
    "The quick brown fox jumps over the lazy dog, while the other dogs are sleeping.",
    "Déjà vu: naïve cafés in Zürich serve crème brûlée. 你好，世界。",
    "A user asks a question, and the assistant answers what the system allows.",
]


def bpe_tokenizer(style="gpt-2"):
    """Byte-level BPE that splits text as GPT-2, SmolLM2 ("smollm") or Llama 3 ("llama3") does."""
    from tokenizers import Regex, Tokenizer, decoders, models, processors, trainers
    from tokenizers import pre_tokenizers as pre
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE(ignore_merges=style == "llama3"))
    tokenizer.pre_tokenizer = {
        "gpt-2": pre.ByteLevel(add_prefix_space=False),
        "smollm": pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)]),
        "llama3": pre.Sequence(
            [
                pre.Split(Regex(LLAMA3_PATTERN), "isolated"),
                pre.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        ),
    }[style]
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    if style == "llama3":
        add_bos = processors.TemplateProcessing(
            single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), add_bos])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|endoftext|>", eos_token="<|im_end|>", chat_template=CHATML
    )


@functools.cache
def sentencepiece_model():
    return train_sentencepiece(CORPUS, vocab_size=420, byte_fallback=True, split_digits=True)


def spm_tokenizer(folder):
    """Llama 2's kind of tokenizer. Its tokenizer.model is left in `folder`."""
    from transformers import LlamaTokenizer

    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    return LlamaTokenizer.from_pretrained(folder, add_bos_token=True, chat_template=INSTRUCT)


def make_llama(folder, *, tokenizer="bpe", seed=0, dtype="float32", max_shard_size="1GB", **config):
    """Save a model in `folder`, and return its path.

    `tokenizer` is "spm", "bpe" (GPT-2's split, ChatML), "smollm" or "llama3". `config` overrides fields of
    the model's config, among them `model_type`.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if tokenizer == "spm":
        encoder = spm_tokenizer(folder)
    else:
        encoder = bpe_tokenizer("gpt-2" if tokenizer == "bpe" else tokenizer)
    encoder.save_pretrained(folder)
    defaults = {
        "model_type": "llama",
        "vocab_size": len(encoder),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": encoder.bos_token_id,
        "eos_token_id": encoder.eos_token_id,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**defaults | config))
    randomize(model, seed)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def randomize(model, seed=0):
    """The usual start (tiny matrices, gains of one, no bias) would hide a wrong RoPE, gain or bias."""
    import torch

    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, values in model.named_parameters():
            noise = torch.randn(values.shape, generator=random)
            if values.ndim >= 2:
                values.copy_(noise * 1.5 / values.shape[-1] ** 0.5)
            else:
                values.copy_(
                    noise * 0.2 + bool(re.search("norm|ln_", name, re.IGNORECASE) and "bias" not in name)
                )
            # Large enough for a sink to take a share, for gpt-oss's clamps to bite, and for a state to last.
            if name.endswith(("sinks", "gate_up_proj_bias")):
                values.copy_(noise * 3)
            elif name.endswith(("A_log", "dt_bias")):
                values.copy_(noise - 1)
            elif name.endswith("scale"):
                values += 1
            elif name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
                values *= 0.2  # its attention has no other scale
        for name, values in model.named_buffers():
            if name.endswith("layer_scalar"):
                values.uniform_(0.5, 1.2, generator=random)
    return model


def converted(folder):
    convert(folder, folder.with_suffix(".gguf"), "F32", progress=False, name="model")
    return folder.with_suffix(".gguf")


def edit_json(path, *, drop=(), **changes):
    """Change the top-level keys of a JSON file."""
    content = json.loads(path.read_text(encoding="utf-8")) | changes
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in drop}), encoding="utf-8")

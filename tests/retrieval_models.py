"""Tiny random embedding models and rerankers, saved as the published ones are."""

import base64
import functools
import io
import json
import subprocess

import gguf
import sentencepiece
import torch
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import processors
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_models import CORPUS, bpe_tokenizer, randomize
from test_bert import make_bert
from tiny_models import finish

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
ODD_TEXTS = [
    "",
    " ",
    "  Two  spaces\u00a0and\ta tab,\r\nand some at the end  ",
    "\uff26\uff55\uff4c\uff4c width, ﬁne ligatures, ① ㍿ x² and ™",
    "cafe\u0301 and café; Ελληνικά, русский, العربية, עברית, हिन्दी, ไทย, 한국어, 日本語のテキスト",
    "👩\u200d👩\u200d👧 🦙🦙 \U000e0001 \u200b zero\u200bwidth \ufeff \x00\x07 \x85 ▁marked▁",
    "x" * 120,
]


@functools.cache
def unigram_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*CORPUS, "<s> </s> <unk>"]),
        model_writer=model,
        vocab_size=150,
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
    )
    return ModelProto.FromString(model.getvalue())


def unigram_pieces():
    """XLM-RoBERTa puts four tokens of its own in place of SentencePiece's three."""
    own = [(text, 0.0) for text in ("<s>", "<pad>", "</s>", "<unk>")]
    return [*own, *((piece.piece, piece.score) for piece in unigram_model().pieces[3:]), ("<mask>", 0.0)]


def save_unigram(folder):
    from transformers import XLMRobertaTokenizer

    folder.mkdir()
    XLMRobertaTokenizer(vocab=unigram_pieces()).save_pretrained(folder)
    content = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    character_map = base64.b64encode(unigram_model().normalizer_spec.precompiled_charsmap).decode()
    content["normalizer"] = {"type": "Precompiled", "precompiled_charsmap": character_map}
    (folder / "tokenizer.json").write_text(json.dumps(content), encoding="utf-8")


def make_xlm_roberta(folder, kind=AutoModel, **config):
    save_unigram(folder)
    sizes = SIZES | {"vocab_size": 160, "max_position_embeddings": 130, "type_vocab_size": 1}
    randomize(kind.from_config(AutoConfig.for_model("xlm-roberta", **sizes | config))).save_pretrained(folder)
    return folder


def make_bert_reranker(folder, num_labels=1):
    config = AutoConfig.from_pretrained(make_bert(folder), num_labels=num_labels)
    randomize(AutoModelForSequenceClassification.from_config(config)).save_pretrained(folder)
    return folder


def make_qwen3(folder, kind=AutoModelForCausalLM, *, adds_eos=False, **config):
    tokenizer = bpe_tokenizer()
    tokenizer.add_tokens(["yes", "no", "<think>", "</think>"])
    tokenizer.pad_token = "<|endoftext|>"
    if adds_eos:  # which is not the one that the tokenizer's config names
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
        )
    tokenizer.save_pretrained(folder)
    sizes = SIZES | {"vocab_size": len(tokenizer), "head_dim": 16, "num_key_value_heads": 2}
    sizes |= {"max_position_embeddings": 1024, "pad_token_id": 0}
    randomize(kind.from_config(AutoConfig.for_model("qwen3", **sizes | config))).save_pretrained(folder)
    return folder


def peer_output(peer, path, text, *options):
    """llama-embedding prints from a thread, and on a busy machine may exit before all is written."""
    command = [peer("llama-embedding"), "-m", path, "-p", text, "-t", "1", "-fa", "off", *options]
    command += ["--embd-normalize", "-1", "--embd-output-format", "array"]
    for _ in range(10):
        output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
        if output.strip().endswith(b"]]"):
            break
    # Not JSON: a reranker's scores are followed by whatever lies after them in memory, which may be NaN.
    return [float(number) for number in output.strip(b"[]\n ").split(b",")]


def write_as_llama_cpp(folder, path, *, drop=()):
    """An XLM-RoBERTa reranker as llama.cpp first wrote them: no pooling, labels or key for the separator."""
    network = AutoModelForSequenceClassification.from_pretrained(folder)
    writer, pieces, kinds = gguf.GGUFWriter(path, "bert"), unigram_pieces()[:-1], gguf.TokenType
    n_padded = network.config.vocab_size - len(pieces)
    writer.add_block_count(2)
    writer.add_context_length(128)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(96)
    writer.add_head_count(4)
    writer.add_layer_norm_eps(network.config.layer_norm_eps)
    writer.add_causal_attention(False)
    writer.add_tokenizer_model("t5")
    writer.add_token_list([text for text, _ in pieces] + [f"[PAD{i}]" for i in range(n_padded)])
    writer.add_token_scores([score for _, score in pieces] + [-10000.0] * n_padded)
    normal = [kinds.NORMAL] * (len(pieces) - 4)
    writer.add_token_types([kinds.CONTROL] * 3 + [kinds.UNKNOWN] + normal + [kinds.UNUSED] * n_padded)
    writer.add_add_space_prefix(True)
    writer.add_remove_extra_whitespaces(True)
    writer.add_token_type_count(1)
    writer.add_precompiled_charsmap(unigram_model().normalizer_spec.precompiled_charsmap)
    for role, token in {"bos": 0, "pad": 1, "eos": 2, "sep": 2, "unk": 3}.items():
        getattr(writer, f"add_{role}_token_id")(token)
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 2)
    for source, values in network.state_dict().items():
        name = names.get_name(source.removeprefix("roberta."), try_suffixes=(".weight", ".bias"))
        if name not in drop:
            values = values[2:] if name == "position_embd.weight" else values
            writer.add_tensor(name, torch.atleast_1d(values.squeeze()).numpy())
    finish(writer)
    return path

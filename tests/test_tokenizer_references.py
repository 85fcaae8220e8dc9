"""The tokenizer against llama.cpp's test cases, llama.cpp itself, and transformers on a real model."""

import json
import re
import subprocess

import pytest

from llama_cpp.chat import ChatTemplate
from llama_cpp.gguf_file import GGUFFile
from llama_cpp.tokenizer import Vocabulary
from llama_cpp.tokenizer.patterns import PRE_TOKENIZERS
from vocab_files import (
    ATOMS,
    bpe_keys,
    open_vocabulary,
    random_texts,
    reference_bpe,
    reference_spm,
    spm_keys,
    write_vocabulary,
)

PUBLISHED = [
    "deepseek-coder",
    "deepseek-llm",
    "falcon",
    "gpt-2",
    "llama-spm",
    "mpt",
    "phi-3",
    "refact",
    "starcoder",
]
# llama.cpp's regular expressions only come close to some published patterns. These show the difference.
APPROXIMATED = {
    "tekken gpt-4o llama4 minimax-m2 kanana2 talkie": lambda atom: not atom.isascii(),
    "kimi-k2 youtu": lambda atom: atom != atom.lower() or "\u0301" in atom,
    "deepseek-llm deepseek-coder": lambda atom: atom == "\u3000",
    "deepseek-v3 hunyuan-dense joyai-llm": lambda atom: atom == "~",
}


def atoms_for(name):
    differs = [test for names, test in APPROXIMATED.items() if name in names.split()]
    return [atom for atom in ATOMS if not any(test(atom) for test in differs)]


def run_peer(peer, path, text, *flags):
    command = [peer("llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape", *flags]
    result = subprocess.run(command, input=text.encode(), capture_output=True, timeout=120)
    log = result.stderr.decode(errors="replace")
    if "unknown pre-tokenizer" in log:
        pytest.skip("this build of llama.cpp is older than the pre-tokenizer")
    assert result.returncode == 0, log
    return json.loads(result.stdout), log


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_cases(shared_data, name):
    path = shared_data / "vocab" / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    vocabulary = open_vocabulary(path)
    for text, line in zip(texts, lines, strict=True):
        expected = [int(token) for token in line.split()]
        assert vocabulary.encode(text) == expected, text
        assert vocabulary.decode(expected) == text
    assert open_vocabulary(path).encode(text) == expected


@pytest.mark.peer
# Older builds give Pixtral the pattern of Llama 3, and newer ones that of Tekken, as we do.
@pytest.mark.parametrize("pre", [pre for pre in PRE_TOKENIZERS if pre != "pixtral"])
def test_each_pre_tokenizer_cuts_as_llama_cpp_does(tmp_path, peer, pre):
    reference = reference_bpe(["<|bos|>", "<|next|>"])
    keys = bpe_keys(reference, pre=pre, bos_token_id=reference.token_to_id("<|bos|>"))
    path = write_vocabulary(tmp_path / "v.gguf", keys)
    text = "<|next|>".join(random_texts(300, atoms=atoms_for(pre)))
    assert open_vocabulary(path).encode_prompt(text) == run_peer(peer, path, text)[0]


@pytest.mark.peer
@pytest.mark.parametrize("name", ["plain", "Phi-3-mini"])
@pytest.mark.parametrize("special", [True, False])
def test_spm_handles_added_tokens_as_llama_cpp_does(tmp_path, peer, name, special):
    control, user = ["<|end|>", "<|user|>", "<|endoftext|>"], ["<think>", "<u>"]
    keys = spm_keys(reference_spm(), control, user)
    path = write_vocabulary(tmp_path / "v.gguf", keys, {"general.name": name})
    text = "".join(random_texts(100, atoms=[*ATOMS, *control, *user, "<s>", "</s>", "<unk>"]))
    expected, _ = run_peer(peer, path, text, *([] if special else ["--no-parse-special"]))
    assert open_vocabulary(path).encode(text, add_bos=True, special=special) == expected


@pytest.mark.peer
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_vocabularies_agree_with_llama_cpp(shared_data, peer, name):
    path = shared_data / "vocab" / f"ggml-vocab-{name}.gguf"
    vocabulary = open_vocabulary(path)
    text = "".join(random_texts(200, atoms=[*atoms_for(name), *list(vocabulary.control_tokens.ids)[:8]]))
    expected, log = run_peer(peer, path, text)
    assert vocabulary.encode_prompt(text) == expected
    assert vocabulary.eog == {int(token) for token in re.findall(r"EOG token\s*= (\d+)", log)}
    for role, label in {"bos": "BOS", "eos": "EOS", "nl": "LF", "prefix": "FIM PRE"}.items():
        found = re.search(rf"{label} token\s*= (\d+)", log)
        assert getattr(vocabulary, role) == (int(found[1]) if found else -1), role


@pytest.mark.hub
def test_smollm2_agrees_with_transformers(smol_gguf):
    from transformers import PreTrainedTokenizerFast

    # AutoTokenizer would put GPT-2's pre-tokenizer in place of the one in tokenizer.json.
    reference = PreTrainedTokenizerFast.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    file = GGUFFile(smol_gguf)
    vocabulary = Vocabulary(file)
    for text in random_texts(300, atoms=[*ATOMS, "<|im_start|>", "<|im_end|>"]):
        expected = reference.encode(text)
        assert vocabulary.encode_prompt(text) == expected, text
        assert vocabulary.decode(expected, special=True) == text

    roles = ["user", "assistant", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, random_texts(3), strict=True)]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert ChatTemplate(vocabulary, file.metadata).tokenize(messages) == expected

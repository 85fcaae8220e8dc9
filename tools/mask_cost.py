"""Prints the CPU time that constraints take on a model's vocabulary: mask_cost.py MODEL.gguf JSON.gbnf"""

import json
import statistics
import sys
import time
from pathlib import Path

from llama_cpp import Grammar
from llama_cpp.gguf_file import GGUFFile
from llama_cpp.tokenizer import Vocabulary

SENTENCES = "She wrote the first program, for an engine that was never built. " * 20
RECORD = json.dumps({"name": "Ada Lovelace", "born": 1815, "life": SENTENCES})
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "born": {"type": "integer"}, "life": {"type": "string"}},
}
OVERLAPPING = 'root ::= [^()]+ tail\ntail ::= "." | "(" tail ")"'


def main(model: Path, json_gbnf: Path) -> None:
    vocabulary = Vocabulary(GGUFFile(model))
    start = time.process_time()
    Grammar.from_regex("a")._matcher(vocabulary)
    print(f"{vocabulary.n_vocab:,} tokens, read in {time.process_time() - start:.2f} s")
    for name, grammar, text in [
        ("schema", Grammar.from_json_schema(SCHEMA), RECORD),
        (json_gbnf.name, Grammar.from_gbnf(json_gbnf.read_text("utf-8")), RECORD),
        ("regex", Grammar.from_regex(r"[A-Za-z ,.]+"), SENTENCES),
        ("overlapping rules", Grammar.from_gbnf(OVERLAPPING), SENTENCES[:200]),
    ]:
        tokens = vocabulary.encode(text)
        matcher = grammar._matcher(vocabulary, trim_space=vocabulary.adds_space_prefix)
        costs = []
        for n_tokens in range(1, len(tokens) + 1):
            start = time.process_time()
            matcher.allowed(tokens[:n_tokens])
            costs.append(1000 * (time.process_time() - start))
        print(f"{name}: {statistics.mean(costs):.2f} ms a mask, {max(costs):.2f} ms at most")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))

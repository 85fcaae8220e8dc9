"""The flags that say how tokens are chosen, and where a text ends."""

import argparse
import re
from pathlib import Path
from typing import Any

from .. import arguments
from . import options

# The flag and its other names, its keyword in the API, its type and its help.
_NUMBERS = [
    ("--temp", "temperature", float, "0 always takes the likeliest token (default 0.8)"),
    ("--top-k", "top_k", int, "keep this many tokens; 0 keeps all (default 40)"),
    ("--top-p", "top_p", float, "keep this much of the probability (default 0.95)"),
    ("--min-p", "min_p", float, "drop tokens below this share of the likeliest (default 0)"),
    ("--tfs", "tfs_z", float, "tail-free sampling; 1 is off (default 1)"),
    ("--typical --typical-p", "typical_p", float, "locally typical sampling; 1 is off (default 1)"),
    ("--repeat-penalty", "repeat_penalty", float, "1 is no penalty (default 1)"),
    ("--repeat-last-n", "repeat_last_n", int, "tokens that the penalties look at; -1 is all (default 64)"),
    ("--frequency-penalty", "frequency_penalty", float, "taken from a logit for each use (default 0)"),
    ("--presence-penalty", "presence_penalty", float, "taken from a logit once (default 0)"),
    ("--dynatemp-range", "dynatemp_range", float, "how far entropy moves the temperature (default 0)"),
    ("--dynatemp-exp", "dynatemp_exponent", float, "the power of that entropy (default 1)"),
    ("--mirostat", "mirostat_mode", int, "Mirostat's version, 1 or 2; 0 is off (default 0)"),
    ("--mirostat-ent", "mirostat_tau", float, "its target surprise (default 5)"),
    ("--mirostat-lr", "mirostat_eta", float, "its learning rate (default 0.1)"),
]

FLAGS = {keyword: flags.split()[0] for flags, keyword, _, _ in _NUMBERS} | {
    "seed": "--seed",
    "logit_bias": "--logit-bias",
    "json_schema": "--json-schema",
}


def add_arguments(parser: argparse.ArgumentParser, n_predict: int | None) -> None:
    default = "256 for a prompt, -1 for a chat" if n_predict is None else n_predict
    sampling = parser.add_argument_group("sampling", "A model's own settings replace these defaults.")
    sampling.add_argument(
        "-n",
        "--n-predict",
        type=int,
        default=n_predict,
        metavar="N",
        help=f"the most tokens to generate; -1 is no limit but the context's (default {default})",
    )
    sampling.add_argument("-s", "--seed", type=int, metavar="N", help="default: a random one")
    sampling.add_argument("--stop", action="append", metavar="TEXT", help="end before this; may be repeated")
    for flags, keyword, kind, meaning in _NUMBERS:
        sampling.add_argument(*flags.split(), dest=keyword, type=kind, metavar="N", help=meaning)
    sampling.add_argument(
        "-l",
        "--logit-bias",
        action="append",
        type=_bias,
        default=[],
        metavar="ID+BIAS",
        help="such as 15043+1.5, or 15043-inf to ban the token; may be repeated",
    )
    form = parser.add_argument_group("constrained output").add_mutually_exclusive_group()
    form.add_argument("--grammar", metavar="GBNF", help="a grammar that the text must follow")
    form.add_argument("--grammar-file", type=Path, metavar="FILE", help="the same, from a file")
    form.add_argument("-j", "--json-schema", metavar="JSON", help="a schema that the text must fit")
    form.add_argument("-jf", "--json-schema-file", type=Path, metavar="FILE", help="the same, from a file")


def _bias(text: str) -> tuple[int, float]:
    try:
        token, bias = re.split(r"(?=[+-])", text, maxsplit=1)
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a token id and a signed number") from None


def keywords(args: argparse.Namespace) -> dict[str, Any]:
    """What `Model.stream` and `Model.stream_chat` take."""
    n_predict = arguments.integer("-n", args.n_predict, -1)
    biases: dict[int, float] = {}
    for token, bias in args.logit_bias:
        biases[token] = biases.get(token, 0) + bias
    return {keyword: getattr(args, keyword) for _, keyword, _, _ in _NUMBERS} | {
        "max_tokens": None if n_predict == -1 else n_predict,
        "seed": args.seed,
        "stop": args.stop,
        "logit_bias": biases,
        "grammar": options.read_file(args.grammar_file) if args.grammar_file else args.grammar,
        "json_schema": options.read_file(args.json_schema_file)
        if args.json_schema_file
        else args.json_schema,
    }

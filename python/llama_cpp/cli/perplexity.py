"""Measure how well a model predicts a text, and how far it is from a base model."""

import argparse
import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from .. import arguments
from ..errors import ArgumentError
from ..model import Model
from ..perplexity import MIN_CTX, Estimate, Scorer, Scores, read_chunks
from . import engine, options
from .output import note, print_table

_PERCENTILES = {"median": 50, "90%": 90, "99%": 99, "99.9%": 99.9, "most": 100}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    parser.add_argument("path", metavar="FILE", nargs="?", help="the text; - is standard input")
    parser.add_argument("-f", "--file", help="the same, as a flag")
    parser.add_argument("--chunks", type=int, default=-1, metavar="N", help="the most to score; -1 is all")
    parser.add_argument("--base", metavar="SOURCE", help="also measure the KL divergence from this model")
    parser.add_argument("--json", action="store_true", help="print one object instead")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    engine.add_arguments(parser, n_ctx=512, n_ctx_help="the tokens of a chunk (default %(default)s)")


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    n_ctx = arguments.integer("-c", args.ctx_size, MIN_CTX)
    most = None if args.chunks == -1 else arguments.integer("--chunks", args.chunks, 1)
    if (args.path is None) == (args.file is None):
        raise ArgumentError("Give one text file: after the model, or with -f. For standard input, give -.")
    path = args.path if args.file is None else args.file
    with ExitStack() as stack:
        source = stack.enter_context(
            options.standard_input() if path == "-" else options.open_text(Path(path))
        )
        model = stack.enter_context(engine.open_model(args))
        model._loaded().weights().require_logits()  # before any complaint about the text
        chunks = read_chunks(model, source, n_ctx, most)
        base = None if args.base is None else stack.enter_context(_open_base(args))
        if n_ctx > model.n_ctx_train:
            note(f"warning: A chunk of {n_ctx:,} tokens is past the trained length, {model.n_ctx_train:,}.")
        scorer = Scorer(model, base, n_ctx)
        total = 0.0
        bar = stack.enter_context(tqdm(total=len(chunks), unit="chunk", file=sys.stderr, disable=args.quiet))
        for chunk in chunks:
            n_before = len(scorer.scores.losses)
            scorer.add(chunk)
            total += sum(scorer.scores.losses[n_before:])
            so_far = Estimate(total / len(scorer.scores.losses), 0).exp().value
            bar.set_postfix_str(f"perplexity {so_far:.4f}", refresh=False)
            bar.update()
    report = {"n_ctx": n_ctx, "chunks": len(chunks), **_figures(scorer.scores)}
    if args.json:
        print(json.dumps(report))
    else:
        print_table(_rows(report))


def _open_base(args: argparse.Namespace) -> Model:
    """As it is stored, so that a model can be compared with itself under an adapter or a smaller cache."""
    return Model(args.base, cache_dir=args.cache_dir, **engine.machine_fields(args))


def _figures(scores: Scores) -> dict[str, Any]:
    losses = np.array(scores.losses)
    figures = {"tokens": len(losses), "perplexity": Estimate.of_mean(losses).exp()._asdict()}
    if not scores.base_losses:
        return figures
    base_losses, divergences = np.array(scores.base_losses), np.array(scores.divergences)
    return figures | {
        "base_perplexity": Estimate.of_mean(base_losses).exp()._asdict(),
        "perplexity_ratio": Estimate.of_mean(losses - base_losses).exp()._asdict(),
        "kl_divergence": Estimate.of_mean(divergences)._asdict(),
        "kl_percentiles": {f"{p:g}": float(np.percentile(divergences, p)) for p in _PERCENTILES.values()},
        "same_top": Estimate.of_mean(np.array(scores.same_top, np.float64))._asdict(),
    }


def _rows(report: dict[str, Any]) -> list[tuple[str, object]]:
    def estimate(key: str, style: str) -> str:
        return f"{report[key]['value']:{style}} +/- {report[key]['error']:{style}}"

    rows: list[tuple[str, object]] = [
        ("scored", f"{report['tokens']:,} tokens, in {report['chunks']:,} chunk(s) of {report['n_ctx']:,}"),
        ("perplexity", estimate("perplexity", ".4f")),
    ]
    if "base_perplexity" not in report:
        return rows
    percentiles = zip(_PERCENTILES, report["kl_percentiles"].values(), strict=True)
    return [
        *rows,
        ("base perplexity", estimate("base_perplexity", ".4f")),
        ("ratio", estimate("perplexity_ratio", ".5f")),
        ("KL divergence", estimate("kl_divergence", ".6f")),
        *((f"  {label}", f"{value:.6f}") for label, value in percentiles),
        ("same top token", estimate("same_top", ".2%")),
    ]

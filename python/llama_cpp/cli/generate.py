"""Continue a text."""

import argparse

from . import engine, options, sampling
from .output import print_stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    options.add_text(parser, "PROMPT", "the text to continue")
    sampling.add_arguments(parser, n_predict=256)
    engine.add_arguments(parser)
    engine.add_draft_arguments(parser)


def run(args: argparse.Namespace) -> None:
    prompt = options.require_text(args)
    keywords = sampling.keywords(args)
    with engine.open_model(args) as model:
        print_stream(model.stream(prompt, **keywords), keywords)

"""Continue a text."""

import argparse

from . import options
from .output import print_stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    options.add_text(parser, "PROMPT", "the text to continue")
    options.add_sampling(parser, n_predict=256)
    options.add_engine(parser)


def run(args: argparse.Namespace) -> None:
    prompt = options.require_text(args)
    sampling = options.sampling_options(args)
    with options.open_model(args) as model:
        print_stream(model.stream(prompt, **sampling), sampling["max_tokens"])

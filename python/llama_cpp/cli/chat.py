"""Answer one message, or hold a conversation."""

import argparse
import importlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import ContextFullError
from ..model import Model
from ..stream import Stream
from . import options
from .output import note, print_stream

_Message = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    options.add_text(parser, "PROMPT", "one message to answer; without it, each line of input is a turn")
    parser.add_argument("-sys", "--system", metavar="TEXT", help="the system message")
    parser.add_argument(
        "--chat-template-file", type=Path, metavar="FILE", help="a Jinja template in place of the model's"
    )
    options.add_sampling(parser, n_predict=-1)
    options.add_engine(parser)


def run(args: argparse.Namespace) -> None:
    prompt = options.read_text(args)
    template = options.read_file(args.chat_template_file) if args.chat_template_file else None
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    sampling = options.sampling_options(args)
    with options.open_model(args, chat_template=template) as model:
        if prompt is None:
            _converse(model, system, sampling)
        else:
            messages = [*system, {"role": "user", "content": prompt}]
            print_stream(model.stream_chat(messages, **sampling), sampling["max_tokens"])


def _converse(model: Model, system: list[_Message], sampling: dict[str, Any]) -> None:
    at_terminal = sys.stdin.isatty()
    history: list[_Message] = []
    for line in _typed_lines() if at_terminal else sys.stdin:
        if not line.strip():
            continue
        question = {"role": "user", "content": line.removesuffix("\n")}
        try:
            history, stream = _start_reply(model, system, history, question, sampling)
            print_stream(stream, sampling["max_tokens"])
        except (KeyboardInterrupt, ContextFullError) as error:
            if not at_terminal:
                raise
            note(f"{error} This turn is left out of the conversation.".lstrip())
            continue
        assert stream.result is not None
        history += [question, stream.result.message]


def _start_reply(
    model: Model,
    system: list[_Message],
    history: list[_Message],
    question: _Message,
    sampling: dict[str, Any],
) -> tuple[list[_Message], Stream]:
    """The reply, and the latest exchanges of `history` that fit the context beside the question."""
    kept = history
    while True:
        try:
            stream = model.stream_chat([*system, *kept, question], **sampling)
        except ContextFullError:
            if not kept:
                raise
            # Half at once, which leaves room to answer and keeps the cache of use for the next turns.
            kept = kept[len(kept) - len(kept) // 4 * 2 :]
            continue
        if n_dropped := (len(history) - len(kept)) // 2:
            note(f"The context is full, so the oldest {n_dropped} exchange(s) are forgotten.")
        return kept, stream


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        importlib.import_module("readline")  # gives `input` editing and recall
    note("Ctrl-C stops a reply, and Ctrl-D leaves.")
    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:  # the prompt is no result
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
        except EOFError:
            print(file=sys.stderr)
            return

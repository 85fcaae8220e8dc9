"""Answer one message, or hold a conversation."""

import argparse
from bisect import bisect_left
from pathlib import Path
from typing import Any, TextIO

from ..errors import ContextFullError
from ..model import Model
from ..stream import Stream
from . import engine, options, sampling
from .output import note, print_stream
from .turns import read_turns
from .wording import in_flags

_Message = dict[str, Any]

_MAX_REPLY_ROOM = 2048  # tokens; keeping more free would cost a large context its history for nothing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    options.add_text(
        parser, "PROMPT", "one message to answer; without it, a conversation is read from the input"
    )
    parser.add_argument("-sys", "--system", metavar="TEXT", help="the system message")
    parser.add_argument(
        "--chat-template-file", type=Path, metavar="FILE", help="a Jinja template in place of the model's"
    )
    parser.add_argument(
        "--chat-template-kwargs",
        type=options.json_object,
        default={},
        metavar="JSON",
        help="the template's variables",
    )
    parser.add_argument(
        "-rea",
        "--reasoning",
        type=str.lower,
        choices=["on", "off", "auto"],
        default="auto",
        help="whether the model thinks first, if its template has the choice",
    )
    sampling.add_arguments(parser, n_predict=-1)
    engine.add_arguments(parser)
    engine.add_draft_arguments(parser)


def run(args: argparse.Namespace) -> None:
    prompt = options.read_text(args)
    template = options.read_file(args.chat_template_file) if args.chat_template_file else None
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    variables = args.chat_template_kwargs
    if args.reasoning != "auto":
        variables = variables | {"enable_thinking": args.reasoning == "on"}
    keywords = sampling.keywords(args)
    keywords |= {"chat_template_kwargs": variables, "reasoning": True}
    with engine.open_model(args, chat_template=template) as model:
        if prompt is None:
            with options.standard_input() as source:
                _converse(model, source, system, keywords)
        else:
            messages = [*system, {"role": "user", "content": prompt}]
            print_stream(model.stream_chat(messages, **keywords), keywords)


def _converse(model: Model, source: TextIO, system: list[_Message], keywords: dict[str, Any]) -> None:
    at_terminal = source.isatty()
    history: list[_Message] = []
    for turn in read_turns(source):
        question = {"role": "user", "content": turn}
        try:
            history, stream = _start_reply(model, system, history, question, keywords)
            print_stream(stream, keywords)
        except (KeyboardInterrupt, ContextFullError) as error:
            if not at_terminal:
                raise
            note(f"{in_flags(str(error))} This turn is left out of the conversation.".lstrip())
            continue
        assert stream.result is not None
        history += [question, stream.result.message]


def _start_reply(
    model: Model,
    system: list[_Message],
    history: list[_Message],
    question: _Message,
    keywords: dict[str, Any],
) -> tuple[list[_Message], Stream]:
    """The reply, and the latest exchanges of `history` that leave it room."""
    n_context, max_tokens = model._loaded().scheduler.limit.n_tokens, keywords["max_tokens"]
    room = min(n_context // 2, _MAX_REPLY_ROOM) if max_tokens is None else min(n_context // 2, max_tokens)
    budget = n_context - max(room, 1)
    n_exchanges = len(history) // 2

    def messages(n_forgotten: int) -> list[_Message]:
        return [*system, *history[2 * n_forgotten :], question]

    def fits(n_forgotten: int, n_tokens: int) -> bool:
        variables = keywords["chat_template_kwargs"]
        return len(model.tokenize_chat(messages(n_forgotten), chat_template_kwargs=variables)) <= n_tokens

    n_forgotten = 0
    if history and not fits(0, budget):
        # Down to half, so that the next turns find their prefix cached. The last exchange stays if it can.
        n_forgotten = bisect_left(range(n_exchanges), True, key=lambda n: fits(n, budget // 2))
        if n_forgotten == n_exchanges and fits(n_exchanges - 1, budget):
            n_forgotten -= 1
    stream = model.stream_chat(messages(n_forgotten), **keywords)
    if n_forgotten:
        note(f"To leave room for the reply, the oldest {n_forgotten} exchange(s) are forgotten.")
    return history[2 * n_forgotten :], stream

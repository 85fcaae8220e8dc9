"""Answer OpenAI's API over HTTP."""

import argparse
import ipaddress
import os

from .. import arguments
from ..protocol import MAX_BODY_BYTES, MAX_QUEUE
from . import engine, options
from .output import note

KEY_VARIABLE = "LLAMA_CPP_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default %(default)s)")
    parser.add_argument(
        "--port", type=int, default=8080, metavar="N", help="0 takes a free one (default %(default)s)"
    )
    parser.add_argument("--api-key", metavar="KEY", help=f"what clients must send (default: ${KEY_VARIABLE})")
    parser.add_argument("-a", "--alias", metavar="NAME", help="the model's name in replies")
    limits = parser.add_argument_group("limits")
    for flag, default, meaning in [
        ("--max-queue", MAX_QUEUE, "open requests, running or waiting; more get 429"),
        ("--max-body-bytes", MAX_BODY_BYTES, "a larger body gets 413"),
        ("--drain-seconds", 300, "how long open requests may go on after SIGTERM"),
    ]:
        help_text = f"{meaning} (default %(default)s)"
        limits.add_argument(flag, type=int, default=default, metavar="N", help=help_text)
    engine.add_serving_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from ..server import create_app, running

    api_key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    drain_seconds = arguments.integer("--drain-seconds", args.drain_seconds)
    fields = engine.serving_fields(args)
    with (
        running.listen(args.host, arguments.integer("--port", args.port, 0, 65535)) as listener,
        engine.open_model(args, **fields) as model,
    ):
        name = args.alias or options.source_name(args.source)
        app = create_app(
            model, name=name, api_key=api_key, max_body_bytes=args.max_body_bytes, max_queue=args.max_queue
        )
        host, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(host).is_loopback:
            note(f"warning: Anyone who can reach {host} may use the model. Set --api-key.")
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"

        def cut() -> None:
            note("The drain is over, so the open requests fail.")
            model.close()

        running.Server(app, drain_seconds, lambda: note(f"Serving {name} at {url}"), cut).run([listener])

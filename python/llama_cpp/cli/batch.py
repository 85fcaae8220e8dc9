"""Answer a JSON Lines file of requests. Run again, a job that was stopped goes on."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import arguments
from ..errors import ArgumentError
from ..safe_files import expanded, output_file, path_text
from . import engine, options, sampling
from .output import note

if TYPE_CHECKING:
    from ..jobs import Job, Pool, Summary, Worker
    from ..jobs.sizing import Share

EXIT_SOME_FAILED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    parser.add_argument("input", metavar="INPUT", help='OpenAI\'s batch lines, or such as {"prompt": "Hi"}')
    parser.add_argument("output", metavar="OUTPUT", help="gets a line for each, in the same order")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace OUTPUT, and drop the journal of a different job"
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    parser.add_argument(
        "--chat-template-kwargs", type=options.json_object, metavar="JSON", help="for lines that have none"
    )
    ray = parser.add_argument_group("Ray", "Each actor opens the model, and reserves -t CPUs.")
    ray.add_argument("--ray", metavar="ADDRESS", help="a cluster's HOST:PORT, or auto; local starts one")
    ray.add_argument("--actors", type=int, metavar="N", help="default: one for each GPU, else for each node")
    ray.add_argument("--gpus-per-actor", type=float, metavar="N", help="default: 1 if the cluster has any")
    sampling.add_arguments(parser, n_predict=None)
    engine.add_serving_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ..jobs import Job

    _check(args)
    source, output = Path(path_text(args.input, "INPUT")), output_file(args.output, "OUTPUT")
    args.name, args.defaults = options.source_name(args.source), _defaults(args)
    fields = engine.serving_fields(args)
    args.template, args.parallel = fields["chat_template"], fields["n_seq_max"]
    with (
        Job.open(source, output, _settings(args), overwrite=args.overwrite) as job,
        _local_pool(args) if args.ray is None else _ray_pool(args, len(job)) as pool,
    ):
        summary = _run_with_progress(job, pool, quiet=args.quiet)
    note(_summary_text(summary, output))
    return EXIT_SOME_FAILED if summary.n_failed else 0


def _check(args: argparse.Namespace) -> None:
    if args.ray is None and (args.actors is not None or args.gpus_per_actor is not None):
        raise ArgumentError("--actors and --gpus-per-actor need --ray.")
    if "-" in (args.input, args.output):
        raise ArgumentError("A job that can go on after a stop needs files, so INPUT and OUTPUT cannot be -.")
    if args.ray == "":
        raise ArgumentError("--ray needs a cluster's HOST:PORT, 'auto' or 'local'.")
    if args.actors is not None:
        arguments.integer("--actors", args.actors, 1)
    if args.threads is not None:
        arguments.integer("-t", args.threads, 0)
    if (n_gpus := args.gpus_per_actor) and not (0.01 <= n_gpus < 1 or (n_gpus > 0 and n_gpus.is_integer())):
        raise ArgumentError(f"--gpus-per-actor must be whole, or a fraction from 0.01 to 1, not {n_gpus:g}.")


def _defaults(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as fields of a body."""
    n_predict = -1 if args.n_predict is None else args.n_predict
    fields = sampling.keywords(argparse.Namespace(**vars(args) | {"n_predict": n_predict}))
    fields |= {"max_tokens": args.n_predict, "chat_template_kwargs": args.chat_template_kwargs}
    return {name: value for name, value in fields.items() if value not in (None, {})}


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    """What changes results. Journals store these names, and a flag's default is left out."""
    settings = args.defaults | {
        "n_ctx": args.ctx_size or None,
        "chat_template": args.template,
        "kv_overrides": dict(sorted(dict(args.override_kv).items())) or None,
    }
    for name, value in vars(args).items():
        if name.startswith(("rope_", "yarn_", "cache_type_")) and value != "f16":
            settings[name] = value
    return {name: value for name, value in settings.items() if value is not None}


def _open_worker(args: argparse.Namespace, share: "Share | None" = None) -> "Worker":
    from ..jobs import Worker

    if share:
        # An actor that reserved no GPU may still see the node's.
        n_gpu_layers = 0 if args.n_gpu_layers is None and not share.n_gpus else args.n_gpu_layers
        args = argparse.Namespace(**vars(args) | {"threads": share.n_cpus, "n_gpu_layers": n_gpu_layers})
    model = engine.open_model(args, chat_template=args.template, n_seq_max=args.parallel)
    return Worker(model, args.name, args.defaults, args.parallel)


@contextmanager
def _local_pool(args: argparse.Namespace) -> Iterator["Pool"]:
    from ..jobs import LocalPool

    worker = _open_worker(args)
    with worker.model:
        yield LocalPool(worker)


def _for_actors(source: str | None) -> str | None:
    """An actor has another working folder. What is not here is a hub id, or a path on the nodes."""
    return str(Path(expanded(source)).absolute()) if source and options.is_local(source) else source


@contextmanager
def _ray_pool(args: argparse.Namespace, n_lines: int) -> Iterator["Pool"]:
    from ..jobs import cluster, sizing  # first, as it explains a missing Ray

    # isort: split
    from ..jobs.actors import RayPool

    paths = {name: _for_actors(getattr(args, name)) for name in ("source", "cache_dir")}
    remote = argparse.Namespace(**vars(args) | paths)
    remote.draft = args.draft if args.draft == "ngram" else _for_actors(args.draft)
    remote.adapters = [(_for_actors(path), scale) for path, scale in args.adapters]
    n_gpus = 0 if args.gpus_per_actor is None and args.n_gpu_layers == 0 else args.gpus_per_actor
    with cluster.connected(args.ray) as nodes:
        shares = sizing.shares(nodes, args.actors, args.threads, n_gpus, may_grow=args.ray != cluster.LOCAL)
        shares = shares[: max(n_lines, 1)]
        yield RayPool(partial(_open_worker, remote), shares, args.parallel, _note_above_progress)


def _note_above_progress(message: str) -> None:
    from tqdm import tqdm

    with tqdm.external_write_mode(sys.stderr):
        note(message)


def _run_with_progress(job: "Job", pool: "Pool", *, quiet: bool) -> "Summary":
    from tqdm import tqdm

    with ExitStack() as stack:
        bar = None

        def show(n_done: int, n_failed: int) -> None:
            nonlocal bar
            if bar is None:  # only now is it known where the count starts
                interval = 0.1 if sys.stderr.isatty() else 10  # a log keeps every update
                bar = tqdm(total=len(job), initial=n_done, unit="line", mininterval=interval, disable=quiet)
                stack.enter_context(bar)
            bar.set_postfix_str(f"{n_failed:,} failed" if n_failed else "", refresh=False)
            bar.update(n_done - bar.n)

        return job.run(pool, show)


def _summary_text(summary: "Summary", output: Path) -> str:
    text = f"'{output}' has all {summary.n_lines:,} line(s)"
    if summary.n_earlier:
        text += f", {summary.n_earlier:,} of them from an earlier run"
    if summary.n_failed:
        return f"{text}. {summary.n_failed:,} failed; the first error is in its line {summary.first_failed}."
    return f"{text}. None failed."

"""Time prompts and decoding, beside what this machine can do."""

import argparse
import json
from typing import Any

from .. import _native, arguments
from ..benchmark import Benchmark, Case, Timing, Work
from ..model import Model
from . import engine, options
from .output import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    parser.add_argument(
        "--cases",
        default="pp512,tg64",
        help="ppN reads N prompt tokens and tgN decodes N; @D starts D tokens deep, and xS runs S sequences "
        "at once, as in tg16@4096x8 (default %(default)s)",
    )
    parser.add_argument(
        "-r", "--rounds", type=int, default=3, metavar="N", help="the fastest counts (default %(default)s)"
    )
    parser.add_argument("-t", "--threads", type=int, metavar="N", help="default: the cores that may be used")
    parser.add_argument("--phases", action="store_true", help="also show where the time goes")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    engine.add_gpu_arguments(parser)


def run(args: argparse.Namespace) -> None:
    cases = [Case.parse(text) for text in args.cases.split(",")]
    n_rounds = arguments.integer("--rounds", args.rounds, 1)
    with Model(
        args.source, n_threads=args.threads, **engine.gpu_fields(args), **options.source_options(args)
    ) as model:
        n_threads = args.threads or _native.default_thread_count()
        benchmark = Benchmark(model, n_threads, offload_kqv=not args.no_kv_offload)
        benchmark.check_fits(cases)
        setup = {
            "model": model.desc,
            "cpu": _native.cpu_name(),
            "path": benchmark.path,
            "threads": n_threads,
            "repack": benchmark.repacks,
        }
        ceilings = benchmark.ceilings()
        timings = benchmark.run(cases, n_rounds)
        if args.json:
            results = [_as_json(timing, ceilings, args.phases) for timing in timings]
            per_second = {f"{name}_per_second": rate or None for name, rate in ceilings._asdict().items()}
            print(json.dumps({**setup, "ceilings": per_second, "cases": results}, indent=2))
            return
        print_table([*setup.items(), *_ceiling_rows(ceilings)])
        print("\nDecoding is bound by the bandwidth, and prompts by the roof.")
        print(f"{'case':<16}{'tokens/s':>10}{'of bandwidth':>14}{'of roof':>9}", flush=True)
        for timing in timings:
            _print_timing(timing, ceilings, args.phases)


def _as_json(timing: Timing, ceilings: Work, with_phases: bool) -> dict[str, Any]:
    return {
        "case": timing.case.name,
        "tokens_per_second": timing.tokens_per_second,
        "seconds": timing.seconds,
        "bandwidth_share": timing.read_share(ceilings),
        "roof_share": timing.multiply_share(ceilings),
        **({"phases": timing.phases} if with_phases else {}),
    }


def _ceiling_rows(ceilings: Work) -> list[tuple[str, str]]:
    roofs = (
        f"{ceilings.int8_multiplies / 1e9:.0f} G/s in int8, {ceilings.float_multiplies / 1e9:.0f} G/s in F32"
    )
    return [
        ("read bandwidth", f"{ceilings.bytes_read / 1e9:.1f} GB/s"),
        ("multiply-add roof", roofs if ceilings.int8_multiplies else "none on this path"),
    ]


def _print_timing(timing: Timing, ceilings: Work, with_phases: bool) -> None:
    share = timing.multiply_share(ceilings)
    of_roof = "-" if share is None else f"{share:.0%}"
    rate, of_bandwidth = timing.tokens_per_second, timing.read_share(ceilings)
    print(f"{timing.case.name:<16}{rate:>10.1f}{of_bandwidth:>14.0%}{of_roof:>9}", flush=True)
    if with_phases:
        by_time = sorted(timing.phases.items(), key=lambda phase: -phase[1])
        print_table(
            (f"  {name}", f"{1000 * spent:9.1f} ms {spent / timing.seconds:6.1%}") for name, spent in by_time
        )

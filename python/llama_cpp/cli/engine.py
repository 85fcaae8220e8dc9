"""The flags that say how a model is loaded and run."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import arguments, gpus
from ..errors import ArgumentError, DownloadError, ModelFileError, ModelNotFoundError, UnsupportedError
from ..model import Model
from ..overrides import Scalar
from ..scheduling.scheduler import DEFAULT_SEQUENCES
from ..scheduling.speculation import DEFAULT_DRAFT
from . import options
from .output import note

_CACHE_TYPES = ["f32", "f16", "q8_0", "q4_0"]
# The field of `ContextParams`, whose name with dashes is the flag, its type and its help.
_ROPE_FIELDS = [
    ("rope_freq_base", float, "the base of the frequencies"),
    ("rope_freq_scale", float, "multiplies the positions"),
    ("yarn_orig_ctx", int, "the length that was trained before any scaling"),
    ("yarn_ext_factor", float, "from 0, which is linear scaling, to 1"),
    ("yarn_attn_factor", float, "multiplies the rotated queries and keys"),
    ("yarn_beta_fast", float, "pairs that turn more often than this in the original length are not scaled"),
    ("yarn_beta_slow", float, "pairs that turn less often than this are scaled in full"),
]
_BOOLEANS = {"true": True, "false": False}
_OVERRIDE_TYPES: dict[str, Callable[[str], Scalar]] = {
    "int": int,
    "float": float,
    "bool": lambda text: _BOOLEANS[text.lower()],
    "str": str,
}

FLAGS = {name: "--" + name.replace("_", "-") for name, _, _ in _ROPE_FIELDS} | {
    "n_ctx": "-c",
    "n_threads": "-t",
    "n_draft": "--draft-max",
    "n_gpu_layers": "-ngl",
    "main_gpu": "-mg",
    "tensor_split": "-ts",
    "type_k": "-ctk",
    "type_v": "-ctv",
    "use_mlock": "--mlock",
    "kv_overrides": "--override-kv",
    "scale": "The scale of --lora-scaled",
}


def add_arguments(
    parser: argparse.ArgumentParser,
    n_ctx: int = 0,
    n_ctx_help: str = "positions (default: the trained length)",
) -> None:
    engine = parser.add_argument_group("engine")
    engine.add_argument("-c", "--ctx-size", type=int, default=n_ctx, metavar="N", help=n_ctx_help)
    engine.add_argument("-t", "--threads", type=int, metavar="N", help="default: the cores that may be used")
    engine.add_argument("--no-mmap", action="store_true", help="read the file into memory")
    engine.add_argument("--mlock", action="store_true", help="keep the weights from being swapped out")
    for letter, rows in (("k", "keys"), ("v", "values")):
        engine.add_argument(
            f"-ct{letter}",
            f"--cache-type-{letter}",
            type=str.lower,
            choices=_CACHE_TYPES,
            default="f16",
            help=f"how the cache holds {rows} (default %(default)s)",
        )
    engine.add_argument(
        "--override-kv",
        action="append",
        type=_override,
        default=[],
        metavar="KEY=TYPE:VALUE",
        help="stands in for a key of the file; TYPE is int, float, bool or str; may be repeated",
    )
    lora = parser.add_argument_group("LoRA", "An adapter is a GGUF file or a PEFT folder. Several add up.")
    shared: dict[str, Any] = {"dest": "adapters", "action": "append", "default": []}
    lora.add_argument("--lora", type=lambda path: (path, 1.0), metavar="PATH", help="an adapter", **shared)
    lora.add_argument("--lora-scaled", type=_scaled_path, metavar="PATH:SCALE", help="with a scale", **shared)
    add_gpu_arguments(parser)
    _add_rope(parser)


def add_serving_arguments(parser: argparse.ArgumentParser) -> None:
    """For a command that answers many requests. `serving_fields` reads them."""
    parser.add_argument("--chat-template-file", type=Path, metavar="FILE", help="in place of the model's own")
    parser.add_argument(
        "-np",
        "--parallel",
        type=int,
        default=DEFAULT_SEQUENCES,
        metavar="N",
        help="sequences that a model computes at once; 1 counts as 2 (default %(default)s)",
    )
    add_arguments(
        parser, n_ctx_help="positions over all requests (default: each may reach the trained length)"
    )
    add_draft_arguments(parser)


def serving_fields(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "chat_template": options.read_file(args.chat_template_file) if args.chat_template_file else None,
        "n_seq_max": max(2, arguments.integer("-np", args.parallel, 1, arguments.MAX_SEQ_ID + 1)),
    }


def add_draft_arguments(parser: argparse.ArgumentParser) -> None:
    draft = parser.add_argument_group("speculative decoding", "It changes the speed, and never the text.")
    draft.add_argument(
        "-md", "--draft", metavar="ngram|SOURCE", help="guess from the text so far, or with a smaller model"
    )
    draft.add_argument(
        "--draft-max",
        type=int,
        default=DEFAULT_DRAFT,
        metavar="N",
        help="the most tokens to guess at once (default %(default)s)",
    )


def _draft_fields(args: argparse.Namespace) -> dict[str, Any]:
    if (draft := getattr(args, "draft", None)) is None:
        if getattr(args, "draft_max", DEFAULT_DRAFT) != DEFAULT_DRAFT:
            raise ArgumentError("--draft-max needs --draft.")
        return {}
    if draft != "ngram":
        try:
            draft = Model(draft, cache_dir=args.cache_dir, **machine_fields(args))
        except (DownloadError, ModelFileError, ModelNotFoundError, UnsupportedError) as error:
            raise type(error)(f"The draft model cannot be opened. {error}") from None
    return {"draft": draft, "n_draft": args.draft_max}


def add_gpu_arguments(parser: argparse.ArgumentParser) -> None:
    gpus = parser.add_argument_group("GPUs")
    gpus.add_argument(
        "-ngl",
        "--n-gpu-layers",
        type=int,
        metavar="N",
        help="-1 is all (default: as many as fit; on a Mac, 0)",
    )
    gpus.add_argument(
        "-sm",
        "--split-mode",
        type=str.lower,
        choices=["none", "layer", "row"],
        default="layer",
        help="how several GPUs share the model (default %(default)s)",
    )
    gpus.add_argument(
        "-ts", "--tensor-split", type=_shares, metavar="A,B", help="their shares (default: by free memory)"
    )
    gpus.add_argument("-mg", "--main-gpu", type=int, default=0, metavar="N", help="the first GPU to use")
    gpus.add_argument(
        "-nkvo", "--no-kv-offload", action="store_true", help="keep the cache and attention on the CPU"
    )


def gpu_fields(args: argparse.Namespace) -> dict[str, Any]:
    fields = {
        name: getattr(args, name) for name in ("n_gpu_layers", "split_mode", "tensor_split", "main_gpu")
    }
    return {**fields, "offload_kqv": not args.no_kv_offload}


def _shares(text: str) -> list[float]:
    try:
        return [float(share) for share in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers, such as 3,1") from None


def _add_rope(parser: argparse.ArgumentParser) -> None:
    rope = parser.add_argument_group("RoPE", "Each is by default the model's own.")
    rope.add_argument("--rope-scaling", type=str.lower, choices=["none", "linear", "yarn"])
    rope.add_argument("--rope-scale", type=float, metavar="N", help="stretch the context this many times")
    for name, kind, meaning in _ROPE_FIELDS:
        rope.add_argument(FLAGS[name], type=kind, metavar="N", help=meaning)


def _override(text: str) -> tuple[str, Scalar]:
    key, _, typed = text.partition("=")
    try:
        kind, value = typed.split(":", 1)
        return key, _OVERRIDE_TYPES[kind.lower()](value)
    except (KeyError, ValueError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not KEY=TYPE:VALUE with a value of the type int, float, bool or str"
        ) from None


def _scaled_path(text: str) -> tuple[str, float]:
    try:
        path, scale = text.rsplit(":", 1)
        return path, float(scale)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not PATH:SCALE") from None


def machine_fields(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that change no result."""
    return {
        "n_ctx": args.ctx_size,
        "n_threads": args.threads,
        **gpu_fields(args),
        "use_mmap": not args.no_mmap,
        "use_mlock": args.mlock,
    }


def _rope_fields(args: argparse.Namespace) -> dict[str, Any]:
    fields = {name: value for name, _, _ in _ROPE_FIELDS if (value := getattr(args, name)) is not None}
    if args.rope_scale is not None:
        if "rope_freq_scale" in fields:
            raise ArgumentError("Give --rope-scale or its inverse, --rope-freq-scale, not both.")
        fields["rope_freq_scale"] = 1 / arguments.number(
            "--rope-scale", args.rope_scale, arguments.FLOAT_TINY
        )
    if args.rope_scaling:
        fields["rope_scaling_type"] = args.rope_scaling
    return fields


def open_model(args: argparse.Namespace, **fields: Any) -> Model:
    model = Model(
        args.source,
        type_k=args.cache_type_k,
        type_v=args.cache_type_v,
        kv_overrides=dict(args.override_kv),
        **machine_fields(args),
        **_rope_fields(args),
        **_draft_fields(args),
        **options.source_options(args),
        **fields,
    )
    if fields.get("chat_template") is not None:
        model._loaded().chat_template.check()
    if gpus.may_be_there() and args.n_gpu_layers != 0:
        placement = model._loaded().weights().placement
        note(f"{placement}. {placement.reason}".rstrip())
    for path, scale in args.adapters:
        model.apply_lora_from_file(path, scale)
    return model

"""Fuzzes one of our parsers with libFuzzer, under ASan and UBSan. It needs Clang and `pip install atheris`.

    python tests/fuzz.py {gguf,session,gbnf} FOLDER [libFuzzer's flags, such as -max_total_time=1200]

FOLDER keeps the build, the corpus and the findings. A finding's file in place of the flags runs it again.
"""

import os
import shutil
import sys
import warnings
from pathlib import Path

ROOT = Path(__file__).parents[1]
SANITIZE = "-O1 -g1 -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all"
SANITIZE += " -fno-sanitize=vptr,function"  # whose runtime atheris lacks
DATA_BYTES = 8 << 20
GRAMMARS = [
    'root ::= ("a" | b)+ [^\\n\\x00-\\x1f]{1,3} .? # note\nb ::= [α-ω\\]] "\\u00e9"* | <[5]> !<[6]>\n',
    'root ::= sum "=" root? \r\nsum ::= sum "+" [0-9]{2,} | "(" sum ")" |\n  <|im_end|>',
]


def prepare(folder):
    """The instrumented package, and models to start from."""
    from build_support import build, python_options, run

    options = [f"-DCMAKE_{language}_FLAGS={SANITIZE}" for language in ("C", "CXX")]
    options += ["-DCMAKE_C_COMPILER=clang", "-DCMAKE_CXX_COMPILER=clang++", "-DCMAKE_BUILD_TYPE=None"]
    build(ROOT, folder / "build", "-DGGML_CUDA=OFF", "-DGGML_CPU_PATHS=", *options, *python_options())
    shutil.copytree(
        ROOT / "python", folder / "python", ignore=shutil.ignore_patterns("*.so"), dirs_exist_ok=True
    )
    run("cmake", "--install", folder / "build", "--prefix", folder / "python")
    if not (folder / "models").exists():
        write_models(folder / "models")
    return run("g++", "-print-file-name=libstdc++.so").stdout.strip()


def write_models(folder):
    from api_support import edited_gguf
    from hf_models import converted, make_llama
    from test_architectures import IN_BOTH
    from test_bert import make_bert
    from tiny_models import TYPES, write_llama

    for style, config in IN_BOTH.items():
        converted(make_llama(folder / style, **config))
    converted(make_bert(folder / "bert"))
    converted(make_llama(folder / "spm", tokenizer="spm"))
    write_llama(folder / "types.gguf", types=TYPES)
    plain = write_llama(folder / "plain.gguf", n_embd=16, n_head=2, n_head_kv=1, n_layer=1)
    edited_gguf(plain, folder / "window.gguf", {"llama.attention.sliding_window": 2})
    small = {f"linear_{name}": 2 for name in ("key_head_dim", "value_head_dim", "num_value_heads")}
    converted(make_llama(folder / "recurrent", **IN_BOTH["qwen35"] | small))


def gguf_target(folder, scratch):
    """An input is a header. After an even number of bytes, zeros stand in for the weights."""
    import gguf

    from fuzz_targets import use_model

    def target(data):
        scratch.unlink(missing_ok=True)
        scratch.write_bytes(data)
        if len(data) % 2 == 0:
            os.truncate(scratch, DATA_BYTES)
        use_model(scratch)

    paths = sorted(folder.glob("*.gguf"))
    return target, [path.read_bytes()[: gguf.GGUFReader(path).data_offset] for path in paths]


def session_target(folder, scratch):
    """An input's first byte picks the model."""
    from fuzz_targets import open_session, sealed_session, session_context, use_session, write_session
    from llama_cpp import Model

    models = [Model(folder / f"{name}.gguf") for name in ("plain", "window", "recurrent")]
    contexts = [session_context(model) for model in models]

    def target(data):
        scratch.write_bytes(sealed_session(data[1:]))
        use_session(contexts[sum(data[:1]) % len(models)], scratch)

    cases = [(0, 3), (1, 3), (1, 140), (2, 3)]
    return target, [
        bytes([i]) + open_session(write_session(models[i], scratch, n).read_bytes()) for i, n in cases
    ]


def gbnf_target(folder, scratch):
    from fuzz_targets import use_grammar
    from llama_cpp import Model

    model = Model(folder / "plain.gguf", n_threads=1)
    published = [path.read_bytes() for path in ROOT.parent.glob("shared/data/grammars/*.gbnf")]
    return lambda data: use_grammar(model, data.decode(errors="replace")), [
        *map(str.encode, GRAMMARS),
        *published,
    ]


def fuzz(name, folder, flags):
    import atheris

    warnings.simplefilter("ignore")
    with atheris.instrument_imports(include=["llama_cpp"]):
        target, seeds = TARGETS[name](folder / "models", folder / f"{name}-{os.getpid()}.input")
        for seed in seeds:  # which imports what is loaded on first use
            target(seed)
    (corpus := folder / name).mkdir(exist_ok=True)
    for index, seed in enumerate(seeds):
        (corpus / f"seed-{index}").write_bytes(seed)
    inputs = [] if any(not flag.startswith("-") for flag in flags) else [str(corpus)]
    atheris.Setup([sys.argv[0], "-timeout=20", f"-artifact_prefix={corpus}-", *flags, *inputs], target)
    atheris.Fuzz()


TARGETS = {"gguf": gguf_target, "session": session_target, "gbnf": gbnf_target}

if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in TARGETS:
        raise SystemExit(__doc__)
    work = Path(sys.argv[2]).resolve()
    if "asan_with_fuzzer" in os.environ.get("LD_PRELOAD", ""):
        sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in type(each).__module__]
        fuzz(sys.argv[1], work, sys.argv[3:])
    import atheris

    # The sanitizer must come first, and must find the C++ runtime to follow exceptions.
    environment = {
        "LD_PRELOAD": f"{atheris.path()}/asan_with_fuzzer.so {prepare(work)}",
        "PYTHONPATH": str(work / "python"),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",  # the leaks are Python's own
    }
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | environment)

"""Damaged files, long lives and tenfold inputs."""

import sys
import tracemalloc
from pathlib import Path

import gguf
import pytest

from api_support import count_lines, random_tokens, run_python, script
from llama_cpp import Model
from tiny_models import write_llama

TESTS = Path(__file__).parent
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs its limits and /proc")

DAMAGE = """
import faulthandler, random, resource, sys, warnings
from pathlib import Path
sys.path.insert(0, sys.argv[1])
from fuzz_targets import use_model
from llama_cpp import LlamaError, Model

path, data = Path(sys.argv[2]), Path(sys.argv[2]).read_bytes()
first, last, end = map(int, sys.argv[3:])
EDGES = [0, 1, 2, 255, 2**15, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**40, 2**63, 2**64 - 1]
assert use_model(path)
in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (1 << 30),) * 2)
warnings.simplefilter("ignore")
n_loaded = 0
for seed in range(10_000):
    rng, damaged = random.Random(seed), bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        # The vocabulary is most of the header, and gets no more than its turn.
        at = rng.randrange(*rng.choice([(0, first), (first, last), (last, end), (0, len(data))]))
        size = rng.choice([4, 8])
        damaged[at : at + rng.choice([0, size, size, size, size, size, len(data)])] = rng.choice(
            [
                (rng.choice(EDGES) % 256**size).to_bytes(size, "little"),
                rng.randbytes(size),
                bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 : at + size],
            ]
        )
    path.unlink()
    path.write_bytes(damaged)
    print(seed, flush=True)
    faulthandler.dump_traceback_later(20, exit=True)
    try:
        with Model(path, n_threads=1, n_ubatch=8) as model:
            assert model.eval([1, 2, 3]).shape == (model.n_vocab,)
    except LlamaError:
        continue
    n_loaded += 1
    if n_loaded % 10 == 0:
        use_model(path)
print(n_loaded)
"""


@on_linux
def test_ten_thousand_damaged_copies_each_load_or_raise(tmp_path):
    """With 1 GiB of address space to spare, and 20 seconds each."""
    path = write_llama(tmp_path / "m.gguf", types=["Q8_0", "F16", "Q4_0"], n_embd=32, n_ff=32, n_layer=1)
    reader = gguf.GGUFReader(path)
    bounds = [reader.fields[f"tokenizer.ggml.{key}"].offset for key in ("tokens", "bos_token_id")]
    result = run_python(DAMAGE, TESTS, path, *bounds, reader.data_offset)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout[-10:]
    assert 500 < int(result.stdout.split()[-1]) < 9500


LIVES = """
import gc, os, resource, sys
from llama_cpp import Context, Model

def usage():
    pages = map(int, open("/proc/self/statm").read().split()[:2])
    counts = (len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task"))
    return [*(n * resource.getpagesize() for n in pages), *counts]

gc.disable()  # nothing may depend on it for more than small change
for life in range(220):
    with Model(sys.argv[1], n_threads=2, draft="ngram") as model:
        model.chat("Hello", max_tokens=5, json_schema={"type": "array"})
        model.generate(["the wall", "the water"], max_tokens=5)
        model.embed("the wall")
        next(model.stream("a"), None)
        Context(model).eval([1, 2], 0)
    if life in (19, 219):
        gc.collect()
        print(*usage())
    gc.collect(0)
"""


@on_linux
def test_two_hundred_lives_leave_memory_flat(tiny_gguf):
    result = run_python(LIVES, tiny_gguf)
    assert result.stderr == ""
    before, after = ([*map(int, line.split())] for line in result.stdout.splitlines())
    mapped, resident, n_files, n_threads = (b - a for a, b in zip(before, after, strict=True))
    assert (n_files, n_threads) == (0, 0)
    assert resident < 3 << 20  # 15 KiB a life, where the model alone has 400
    assert mapped < 80 << 20  # the allocator may have begun one more arena


def chat_of(n):
    return [{"role": role, "content": "the wall"} for _ in range(n) for role in ("user", "assistant")]


JOBS = {
    "text": lambda model, n: model.detokenize(
        model.tokenize("the wall <|im_end|> é\n" * 50 * n, special=True)
    ),
    "prompt": lambda model, n: model.generate("the wall " * 5 * n, max_tokens=1),
    "reply": lambda model, n: "".join(model.stream("a", max_tokens=5 * n, repeat_penalty=1.1, stop="ab")),
    "prompts": lambda model, n: model.generate([random_tokens(4, i) for i in range(20 * n)], max_tokens=2),
    "texts": lambda model, n: model.embed([f"the wall {i}" for i in range(20 * n)]),
    "continuations": lambda model, n: model.loglikelihood("the", [f" wall {i}" for i in range(20 * n)]),
    "stops": lambda model, n: model.generate("a", max_tokens=20, stop=[f"aaa{i}" for i in range(10 * n)]),
    "long stop": lambda model, n: model.generate("a", max_tokens=10 * n, stop="a" * 5 * n + "b"),
    "broken stop": lambda model, n: model.generate(
        "a", max_tokens=10 * n, stop=["a" * 5 * n + "b", "ac"] * 2
    ),
    "messages": lambda model, n: model.tokenize_chat(chat_of(5 * n)),
}


@pytest.mark.parametrize("name", JOBS)
def test_ten_times_the_input_takes_ten_times_the_work(tmp_path, monkeypatch, name):
    """Work is counted in lines of Python. The engine's share has its own benchmarks."""
    path = write_llama(tmp_path / "m.gguf", n_embd=32, n_ff=32, n_layer=1, n_ctx_train=4096)
    script(monkeypatch, Model(path).tokenize("a"))

    def cost(n):
        model = Model(path, n_threads=1)
        JOBS[name](model, 1)
        tracemalloc.start()
        try:
            return count_lines(lambda: JOBS[name](model, n)), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (n_lines, n_bytes), (more_lines, more_bytes) = cost(8), cost(80)
    # The smaller job runs partly on a cache that is not yet full, and so is a little cheaper for its size.
    assert more_lines <= 15 * n_lines
    assert more_bytes <= 15 * n_bytes

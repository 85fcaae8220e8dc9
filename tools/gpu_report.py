"""Builds the package for this machine's GPU, tests it there and times it. It needs no network.

    python tools/gpu_report.py

The timed models are random, in the shapes of Llama-3.1-8B, and take 9 GB of the temporary folder.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
BANDWIDTH_GOAL, PROMPT_GOAL = 0.65, 20_000  # on an H100


class Shape(NamedTuple):
    n_vocab: int = 128256
    n_embd: int = 4096
    n_ff: int = 14336
    n_layer: int = 32
    n_head: int = 32
    n_head_kv: int = 8


class Cases(NamedTuple):
    n_prompt: int = 512
    n_decoded: int = 128
    n_few: int = 16  # the most tokens for which no matrix is expanded


def build(folder: Path) -> Path:
    """Gives the folder to import the package from."""
    import pybind11

    package = folder / "package"
    shutil.copytree(ROOT / "python", package, ignore=shutil.ignore_patterns("*.so"))
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=native"]
    options += [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    for arguments in (
        ["-S", str(ROOT), "-B", "build", *options],
        ["--build", "build", "--parallel", str(os.cpu_count())],
        ["--install", "build", "--prefix", str(package)],
    ):
        subprocess.run(["cmake", *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return package


def write_model(path: Path, shape: Shape, mix: str) -> None:
    import random_model  # it imports the package, which must be built first

    def llama(n_vocab: int, n_layer: int = shape.n_layer) -> random_model.Layout:
        d, d_ff, head_size = shape.n_embd, shape.n_ff, shape.n_embd // shape.n_head
        d_kv = head_size * shape.n_head_kv
        keys = random_model.common_keys(d, shape.n_head, shape.n_head_kv, head_size)
        keys |= {"context_length": 8192, "block_count": n_layer, "feed_forward_length": d_ff}
        block: random_model.Shapes = {"attn_norm": (d,), "ffn_norm": (d,)}
        block |= {"attn_q": (d, d), "attn_k": (d_kv, d), "attn_v": (d_kv, d), "attn_output": (d, d)}
        block |= {"ffn_gate": (d_ff, d), "ffn_up": (d_ff, d), "ffn_down": (d, d_ff)}
        shapes: random_model.Shapes = {
            "token_embd": (n_vocab, d),
            "output": (n_vocab, d),
            "output_norm": (d,),
        }
        for i in range(n_layer):
            shapes |= random_model.in_block(i, block)
        return random_model.Layout(mix, keys, {f"{name}.weight": each for name, each in shapes.items()})

    random_model.LAYOUTS["llama"] = llama
    random_model.write("llama", path, shape.n_vocab, shape.n_layer)


def bench(path: Path, cases: Cases, **environment: str) -> Any:
    command = [sys.executable, "-m", "llama_cpp", "bench", str(path), "--json", "-ngl", "-1", "-sm", "none"]
    command += ["--cases", f"pp{cases.n_prompt},tg{cases.n_decoded},pp{cases.n_few},pp{cases.n_few + 1}"]
    report = json.loads(subprocess.check_output(command, env=os.environ | environment))
    if not report["path"].startswith("cuda"):
        raise SystemExit("The model did not run on a GPU.")
    return report


def time_torch(shape: Shape, cases: Cases, device: str) -> tuple[float, float]:
    """Tokens a second in a prompt and in decoding, by transformers as it comes: no compiling, no graphs."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=shape.n_vocab,
        hidden_size=shape.n_embd,
        intermediate_size=shape.n_ff,
        num_hidden_layers=shape.n_layer,
        num_attention_heads=shape.n_head,
        num_key_value_heads=shape.n_head_kv,
    )
    make: Callable[..., Any] = transformers.AutoModelForCausalLM.from_config
    with torch.device(device):
        model = make(config, dtype=torch.bfloat16).eval()

    def rate(n_steps: int, n_tokens: int) -> float:
        cache, start = None, time.perf_counter()
        for ids in torch.randint(shape.n_vocab, (n_steps, 1, n_tokens)):
            output = model(ids.to(device), past_key_values=cache, logits_to_keep=1)
            cache = output.past_key_values
            output.logits.cpu()  # ours reach the host too
        return n_steps * n_tokens / (time.perf_counter() - start)

    with torch.inference_mode():
        return max(rate(1, cases.n_prompt) for _ in range(3)), max(rate(cases.n_decoded, 1) for _ in range(3))


def time_ours(folder: Path, shape: Shape, cases: Cases) -> None:
    for mix in ("Q4_K_M", "Q8_0"):
        write_model(path := folder / f"{mix}.gguf", shape, mix)
        report, alone = bench(path, cases), bench(path, cases, LLAMA_CPP_CUBLAS="0")
        path.unlink()
        prompt, decode, *around_switch = report["cases"]
        copied = report["ceilings"]["bytes_read_per_second"] / 1e9
        print(f"{mix} on {report['path']}, which copies {copied:,.0f} GB/s, counting reads and writes")
        print(
            f"  prompt  {prompt['tokens_per_second']:9,.0f} tokens/s (goal {PROMPT_GOAL:,}); "
            f"{alone['cases'][0]['tokens_per_second']:,.0f} without cuBLAS"
        )
        print(
            f"  decode  {decode['tokens_per_second']:9,.1f} tokens/s, "
            f"{decode['bandwidth_share']:.0%} of that bandwidth (goal {BANDWIDTH_GOAL:.0%})",
        )
        few, many = (1000 * case["seconds"] for case in around_switch)
        print(f"  {cases.n_few} tokens take {few:.1f} ms, and one more makes that {many:.1f}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--skip-tests", action="store_true", help="only build and time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        package = str(build(Path(name)))
        sys.path.insert(0, package)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [package, os.environ.get("PYTHONPATH")]))
        subprocess.run([sys.executable, "-m", "llama_cpp", "doctor"], check=False)
        import llama_cpp

        if not llama_cpp.supports_gpu_offload():
            raise SystemExit("There is no GPU to test.")
        tests = [sys.executable, "-m", "pytest", "tests/test_cuda.py", "-k", "hardware"]
        status = 0 if args.skip_tests else subprocess.run(tests, cwd=ROOT, check=False).returncode
        time_ours(Path(name), Shape(), Cases())
    prompt, decode = time_torch(Shape(), Cases(), "cuda")
    print(f"PyTorch in BF16\n  prompt  {prompt:9,.0f} tokens/s\n  decode  {decode:9,.1f} tokens/s")
    return status


if __name__ == "__main__":
    sys.exit(main())

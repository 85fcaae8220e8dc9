"""Convert, quantize and run a random model in the shapes of Llama 3.1 8B, and report each step's peak memory.

It needs Linux, and about 33 GB free in FOLDER. The exit status is 1 if a step passes its bound.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

WIDTH, N_FF, N_LAYER, N_HEAD, N_HEAD_KV, N_VOCAB = 4096, 14336, 32, 32, 8, 128256
KV_WIDTH = WIDTH // N_HEAD * N_HEAD_KV
N_POSITIONS = 256
FILE_STEP_BYTES = 500e6  # converting and quantizing must not grow with the model
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": N_FF,
    "num_hidden_layers": N_LAYER,
    "num_attention_heads": N_HEAD,
    "num_key_value_heads": N_HEAD_KV,
    "vocab_size": N_VOCAB,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}
LAYER = {
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KV_WIDTH, WIDTH),
    "self_attn.v_proj": (KV_WIDTH, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (N_FF, WIDTH),
    "mlp.up_proj": (N_FF, WIDTH),
    "mlp.down_proj": (WIDTH, N_FF),
}
ENDS = {"model.embed_tokens": (N_VOCAB, WIDTH), "model.norm": (WIDTH,), "lm_head": (N_VOCAB, WIDTH)}


def write_checkpoint(folder: Path, tokenizer: Path) -> int:
    """Returns the number of parameters. They are cut from one pool, so writing takes as long as a copy."""
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / name, folder)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    shapes = ENDS | {f"model.layers.{i}.{name}": dims for i in range(N_LAYER) for name, dims in LAYER.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    floats = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float32)
    pool, text = (floats.view(np.uint32) >> 16).astype("<u2").tobytes(), json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end, len(pool)):
            file.write(pool[: end - start])
    return end // 2


def fits(bound: float, *arguments: str | Path) -> bool:
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "llama_cpp", *arguments], stdout=subprocess.DEVNULL) as step:
        _, status, usage = os.wait4(step.pid, 0)
    if status:
        raise SystemExit(f"{arguments[0]} failed")
    peak, seconds = usage.ru_maxrss * 1024, time.perf_counter() - started
    print(f"{arguments[0]}: {peak / 1e6:,.0f} MB of {bound / 1e6:,.0f} allowed, {seconds:.0f} s", flush=True)
    return peak <= bound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="a folder with any model's BPE tokenizer.json")
    parser.add_argument("folder", type=Path, help="where the files are made, and removed at the end")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        checkpoint, whole, small = (Path(scratch, name) for name in ("model", "f16.gguf", "q4.gguf"))
        print(f"{write_checkpoint(checkpoint, args.tokenizer):,} parameters", flush=True)
        results = [fits(FILE_STEP_BYTES, "convert", checkpoint, whole, "--type", "f16", "-q")]
        shutil.rmtree(checkpoint)
        results.append(fits(FILE_STEP_BYTES, "quantize", whole, small, "Q4_K_M", "-q"))
        size, cache = small.stat().st_size, N_POSITIONS * N_LAYER * 2 * KV_WIDTH * 2
        print(f"the Q4_K_M file takes {size / 1e6:,.0f} MB")
        prompt = " water" * (N_POSITIONS - 16)
        results.append(fits(1.1 * size + cache + 200e6, "generate", small, prompt, "-n", "8"))
    raise SystemExit(not all(results))


if __name__ == "__main__":
    main()

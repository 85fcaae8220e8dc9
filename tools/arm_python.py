"""Builds the package for aarch64, runs a model from an emulated Python, and compares it with this machine's.

    python tools/arm_python.py

For Debian 12 on x86-64, with g++-aarch64-linux-gnu, qemu-user and the package with its `test` extra. Debian's
Python for arm64 and the wheels for it are unpacked under --folder, and nothing is installed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pybind11
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[1]
MOST_RATIO = 1.25
CPUS = ["cortex-a53", "neoverse-n1", "max"]
TEXT = (
    "The river rises in the hills to the north and reaches the sea after two hundred miles. In spring it "
    "floods the low fields, and the farmers plant only when the water has gone down. A railway has followed "
    "its left bank since 1871, but most of the grain still travels by barge, because that is cheaper."
)
# A prompt, and then its last tokens one at a time, so that both kinds of kernel count.
RUN = """
import sys, numpy as np, llama_cpp
model = llama_cpp.Model(sys.argv[1], n_gpu_layers=0)
tokens = model.tokenize(sys.argv[2])
prompt = model.eval(tokens[:-4], logits_all=True)
np.save(sys.argv[3], [*prompt, *(model.eval(tokens[: len(tokens) - n]) for n in (3, 2, 1, 0))])
word = model.generate("The capital of France is", max_tokens=1, temperature=0)
print(*model.devices, "says that the capital of France is" + str(word))
"""


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def unpack_python(folder: Path) -> None:
    state = folder / "apt"
    for name in ("lists/partial", "archives/partial"):
        (state / name).mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    settings = ["APT::Architecture=arm64", "APT::Architectures=arm64", f"Dir::State={state}"]
    settings += [f"Dir::State::status={state}/status", f"Dir::Cache={state}", "Debug::NoLocking=1"]
    apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
    run(*apt, "update")
    run(
        *apt,
        "install",
        "-y",
        "--download-only",
        "--no-install-recommends",
        "libpython3.11-dev",
        "python3.11",
        "libstdc++6",
    )
    for package in state.glob("archives/*.deb"):
        run("dpkg-deb", "--extract", package, folder / "root")


def build(folder: Path) -> None:
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37)]
    pip = [sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:", "--python-version=3.11"]
    if not (folder / "packages").exists():
        run(*pip, *platforms, "--platform=manylinux2014_aarch64", "--target", folder / "packages", *needs)
    shutil.copytree(
        ROOT / "python", folder / "packages", ignore=shutil.ignore_patterns("*.so"), dirs_exist_ok=True
    )
    headers = folder / "root/usr/include"
    options = [
        f"-DCMAKE_TOOLCHAIN_FILE={ROOT}/vendor/ggml/cmake/arm-linux.cmake",
        "-DCMAKE_BUILD_TYPE=Release",
    ]
    options += [f"-DCMAKE_CXX_FLAGS=-idirafter {headers}", f"-DPython_INCLUDE_DIR={headers}/python3.11"]
    options += [
        f"-DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64;-L;{folder}/root",
        "-DCMAKE_POLICY_DEFAULT_CMP0190=OLD",
    ]
    options += [
        f"-DPython_EXECUTABLE={sys.executable}",
        "-DPYBIND11_USE_CROSSCOMPILING=ON",
        "-DPYTHON_MODULE_EXTENSION=.so",
        "-DPYTHON_MODULE_EXT_SUFFIX=.so",
    ]
    run("cmake", "-S", ROOT, "-B", folder / "build", *options, f"-Dpybind11_DIR={pybind11.get_cmake_dir()}")
    run("cmake", "--build", folder / "build", "--parallel", str(os.cpu_count()))
    run("cmake", "--install", folder / "build", "--prefix", folder / "packages")


def exact_logits(path: Path) -> NDArray[np.float64]:
    """By transformers, in doubles, from the file's own weights."""
    import torch
    import transformers

    import llama_cpp

    model = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)
    with torch.inference_mode():
        logits = model.double()(torch.tensor([llama_cpp.Model(path, vocab_only=True).tokenize(TEXT)])).logits
    return np.asarray(logits[0])


def divergence(exact: NDArray[np.float64], logits: NDArray[np.float64]) -> float:
    p, q = (rows - np.logaddexp.reduce(rows, axis=1, keepdims=True) for rows in (exact, logits))
    return float((np.exp(p) * (p - q)).sum(axis=1).mean())


def main() -> int:
    from llama_cpp.sources import resolve

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/aarch64")
    parser.add_argument("--cpus", nargs="+", default=CPUS, help="for qemu (default %(default)s)")
    args = parser.parse_args()
    folder, path = args.folder.resolve(), resolve(args.source)
    if not (folder / "root").exists():
        unpack_python(folder)
    build(folder)
    exact = exact_logits(path)

    def measure(*python: str | Path) -> float:
        subprocess.run([*python, "-c", RUN, path, TEXT, folder / "logits.npy"], check=True)
        return divergence(exact, np.load(folder / "logits.npy").astype(np.float64))

    own = measure(sys.executable)
    print(f"  KL divergence from exact arithmetic {own:.3g}, over {len(exact)} tokens", flush=True)
    ratios = []
    for cpu in args.cpus:
        qemu = ["qemu-aarch64", "-cpu", cpu, "-L", f"{folder}/root", "-E", f"PYTHONPATH={folder}/packages"]
        ratios.append(measure(*qemu, folder / "root/usr/bin/python3.11") / own)
        print(f"  as {cpu}, {ratios[-1]:.2f} times that (at most {MOST_RATIO})", flush=True)
    return max(ratios) > MOST_RATIO


if __name__ == "__main__":
    sys.exit(main())

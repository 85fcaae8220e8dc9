"""Puts the many-token loops of a build for AArch64 through llvm-mca's models of Neoverse cores.

    cmake -S vendor/ggml -B build/arm --toolchain "$PWD/vendor/ggml/cmake/arm-linux.cmake"
    cmake --build build/arm --target ggml_dotprod && python tools/arm_model.py build/arm

It needs LLVM 19 or later, whose models of these cores are their own. No memory is modelled.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# The arguments of CellBlock in arm/panels.h. Formats of one shape have one loop.
SHAPES = {"Q4_0 and Q8_0": "32, 1, 0, false, false", "Q4_K": "256, 8, 4, true, false"}
KINDS = {"sdot": ("DotCells", 16), "smmla": ("MatrixCells", 32)}  # and the multiply-adds of one
CORES = {"sdot": ["n1", "n2", "v1", "v2"], "smmla": ["n2", "v1", "v2"]}
TILE = 8 * 4  # rows by tokens


class Figure(NamedTuple):
    formats: str
    instruction: str
    core: str
    share: float  # of the roof: that instruction alone, as fast as the same model issues it
    n_spills: int


def loop_of(listing: str, function: str) -> list[str]:
    """The longest stretch that a branch goes back over, with no other branch in it."""
    body = next(
        part for part in listing.split("\n\n") if re.match(rf"\w+ <[\w:]+{re.escape(function)}", part)
    )
    lines = [(int(at, 16), text) for at, text in re.findall(r"(?m)^ +([0-9a-f]+):\s+(.*)", body)]
    branches = [
        (at, m) for at, text in lines if (m := re.match(r"(?:b|b\.\w+|[ct]bn?z)\s.*?0x(\w+) <", text))
    ]
    loops = [
        [text for at, text in lines if int(match[1], 16) <= at < end] + ["b.ne 0"]
        for end, match in branches
        if not any(int(match[1], 16) <= other < end for other, _ in branches)
    ]
    return max(loops, key=len)


def cycles(loop: list[str], core: str, suffix: str) -> float:
    rounds = 100
    command = [f"llvm-mca{suffix}", "-mtriple=aarch64", f"-mcpu=neoverse-{core}", f"-iterations={rounds}"]
    report = subprocess.check_output(
        [*command, "--all-views=false", "--summary-view"], input="\n".join(loop), text=True
    )
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / rounds


def figures(build: Path, suffix: str) -> Iterator[Figure]:
    kernels = next(build.rglob("ggml_dotprod.dir/**/kernels.cpp.o"))
    listing = subprocess.check_output(
        [f"llvm-objdump{suffix}", "-dC", "--no-show-raw-insn", "--mattr=+v8.6a", kernels], text=True
    )
    for instruction, (kind, n_products) in KINDS.items():
        alone = [f"{instruction} v{i}.4s, v30.16b, v31.16b" for i in range(24)]
        for formats, shape in SHAPES.items():
            loop = loop_of(listing, f"CellBlock<ggml::cpu::dotprod::{kind}, {shape}>::multiply(")
            n_needed = int(shape.split(",")[0]) * TILE / n_products
            if sum(line.startswith(instruction) for line in loop) < n_needed:
                raise SystemExit(f"The loop of {formats} on {instruction} was not found whole.")
            for core in CORES[instruction]:
                least = n_needed * cycles(alone, core, suffix) / len(alone)
                share = least / cycles(loop, core, suffix)
                yield Figure(formats, instruction, core, share, sum("[sp" in line for line in loop))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("build", type=Path, help="CMake's folder")
    parser.add_argument(
        "--suffix", default="-19", help="of the names of LLVM's programs (default %(default)s)"
    )
    args = parser.parse_args()
    for each in figures(args.build, args.suffix):
        print(
            f"{each.formats:14} {each.instruction:6} Neoverse {each.core.upper()}  "
            f"{each.share:.1%} of the roof, {each.n_spills} spills"
        )


if __name__ == "__main__":
    main()

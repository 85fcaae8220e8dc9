"""One version of the engine's files, and the manifest that travels with them."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from . import Refusal

MANIFEST = "SNAPSHOT.json"
FORMAT_VERSION = 1
MAIN_HEADER = "include/ggml.h"
OWN_HEADER = "include/ggml-plan.h"  # upstream has none of this name

Checksums = dict[str, str]


def listed(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def differing(a: Mapping[str, object], b: Mapping[str, object]) -> list[str]:
    return sorted(name for name in {*a, *b} if a.get(name) != b.get(name))


@dataclass(frozen=True)
class Snapshot:
    origin: str
    files: Mapping[str, bytes]  # by their paths within the engine's folder

    def text(self, name: str) -> str:
        if name not in self.files:
            raise Refusal(f"{self.origin} has no {name}.")
        return self.files[name].decode("utf-8-sig", errors="replace")

    @cached_property
    def version(self) -> str:
        version = self.text("VERSION").strip()
        if not re.fullmatch(r"[0-9]{1,9}\.[0-9]{1,9}\.[0-9]{1,9}", version):
            raise Refusal(f"The VERSION of {self.origin} must be X.Y.Z, not {version[:40]!r}.")
        return version

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, self.version.split(".")))

    @cached_property
    def abi(self) -> int:
        """0 for the engines before 0.3.0, which stated none."""
        match = re.search(r"^#\s*define\s+GGML_ABI\s+([0-9]{1,9})\b", self.text(MAIN_HEADER), re.MULTILINE)
        return int(match[1]) if match else 0

    @cached_property
    def checksums(self) -> Checksums:
        return {name: hashlib.sha256(self.files[name]).hexdigest() for name in sorted(self.files)}

    def __str__(self) -> str:
        return f"{self.version} (ABI {self.abi})"

    def with_manifest(self) -> dict[str, bytes]:
        manifest = {
            "format": FORMAT_VERSION,
            "version": self.version,
            "abi": self.abi,
            "sha256": self.checksums,
        }
        return {MANIFEST: json.dumps(manifest, indent=1).encode() + b"\n", **self.files}

    def verify(self, manifest: bytes) -> None:
        try:
            stated = json.loads(manifest)
            if stated["format"] != FORMAT_VERSION:
                raise Refusal(
                    f"{self.origin} is in snapshot format {stated['format']}, and this tool reads format "
                    f"{FORMAT_VERSION}. Use the tool of the release that packed it."
                )
            checksums, version, abi = dict(stated["sha256"]), stated["version"], stated["abi"]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise Refusal(f"The {MANIFEST} of {self.origin} is damaged: {error!r}.") from None
        if wrong := differing(checksums, self.checksums):
            kinds = {(True, True): "changed", (True, False): "missing", (False, True): "added"}
            faults = [f"{name} ({kinds[name in checksums, name in self.files]})" for name in wrong]
            raise Refusal(f"{self.origin} does not match its checksums: {listed(faults)}. Pack it again.")
        if (version, abi) != (self.version, self.abi):
            raise Refusal(f"{self.origin} says that it is {version} (ABI {abi}), but its files are {self}.")


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, data in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

"""What git knows of the engine's folder."""

import os
import shutil
import subprocess
from pathlib import Path

ENGINE = "vendor/ggml"


def git(checkout: Path, *arguments: str) -> bytes | None:
    """What the command prints, or None if it fails."""
    if not shutil.which("git"):
        return None
    command = ["git", "--no-optional-locks", "-C", str(checkout), *arguments]
    process = subprocess.run(command, capture_output=True, check=False)
    return None if process.returncode else process.stdout


def uncommitted(checkout: Path) -> list[str] | None:
    """The engine's files that differ from the last commit. None if git does not hold the engine."""
    changed = git(checkout, "diff", "-z", "--name-only", "--no-renames", "--relative", "HEAD", "--", ENGINE)
    added = git(checkout, "ls-files", "-z", "--others", "--exclude-standard", "--", ENGINE)
    if changed is None or added is None or not git(checkout, "ls-tree", "HEAD", ENGINE):
        return None
    return sorted(
        os.fsdecode(name).removeprefix(f"{ENGINE}/") for name in (changed + added).split(b"\0") if name
    )


def commits_since_version(checkout: Path) -> int:
    """How many commits have changed the engine since the one that last changed its VERSION."""
    raised = git(checkout, "rev-list", "-1", "HEAD", "--", f"{ENGINE}/VERSION")
    count = raised and git(checkout, "rev-list", "--count", f"{raised.decode().strip()}..HEAD", "--", ENGINE)
    return int(count or 0)

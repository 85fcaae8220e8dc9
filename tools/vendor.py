#!/usr/bin/env python3
"""Move vendor/ggml from one version of the engine to another. See docs/upgrading.md."""

import argparse
import os
import sys
from contextlib import nullcontext
from pathlib import Path

from vendoring import Refusal, conformance, containers, git, surface
from vendoring.folders import read_own
from vendoring.history import History
from vendoring.snapshot import Snapshot, differing, listed, write_files

CHECKOUT = Path(__file__).resolve().parents[1]
REBUILD = "Build the package again to use it: pip install ."


def local_edits(history: History, current: Snapshot) -> list[str] | None:
    """The files that neither a commit nor the last upgrade put there. None if there is neither."""
    record = history.last()
    since_upgrade = differing(record.new, current.checksums) if record else None
    if uncommitted := git.uncommitted(CHECKOUT):  # of which strays are no edits
        uncommitted = [
            n for n in uncommitted if n in current.files or not os.path.lexists(history.engine / n)
        ]
    candidates = [edits for edits in (uncommitted, since_upgrade) if edits is not None]
    return min(candidates, key=len, default=None)


def status(history: History, current: Snapshot, args: argparse.Namespace) -> None:
    edits, record = local_edits(history, current), history.last()
    print(f"Engine: {current}, {len(current.files)} files")
    print("Local edits:", "unknown, as git does not hold it" if edits is None else len(edits) or "none")
    for name in edits or []:
        print(f"  {name}")
    if count := git.commits_since_version(CHECKOUT):
        print(f"Commits that changed it since VERSION was raised: {count}")
    if record and record.new == current.checksums:
        print(f"Rollback: to {record.old_version}")


def pack(history: History, current: Snapshot, args: argparse.Namespace) -> None:
    if args.out.resolve().is_relative_to(history.engine):
        raise Refusal(f"'{args.out}' is inside the engine's folder. Pack to another place.")
    if caches := [name for name in current.files if name.endswith("CMakeCache.txt")]:
        raise Refusal(f"CMake has built among the sources: {listed(caches)}. Delete what it made there.")
    containers.write(current, args.out)
    print(f"Packed {current}, {len(current.files)} files, into {'the folder ' * args.out.is_dir()}{args.out}")


def diff(history: History, current: Snapshot, args: argparse.Namespace) -> None:
    print(surface.report(current, containers.read_any(args.snapshot, CHECKOUT)))


def check_fit(current: Snapshot, new: Snapshot, allows_older: bool) -> None:
    if new.abi != current.abi:
        raise Refusal(
            f"{new.origin} has ABI {new.abi}, and this checkout is written for ABI {current.abi}. "
            "Merge the commits that changed the ABI, which change src/ too."
        )
    client = "\n".join(
        path.read_text(errors="replace") for path in CHECKOUT.glob("src/**/*") if path.is_file()
    )
    if broken := surface.breaks(current, new, client):
        raise Refusal(
            f"{new.origin} says that it has ABI {new.abi}, but it changes or lacks what src/ uses: "
            f"{listed(broken)}."
        )
    if new.release == current.release:
        raise Refusal(
            f"{new.origin} has other files under the same version, {new.version}. Raise its VERSION."
        )
    if new.release < current.release and not allows_older:
        raise Refusal(
            f"{new.origin} is {new.version}, which is older than {current.version}. "
            "Use `rollback`, or add --downgrade."
        )


def upgrade(history: History, current: Snapshot, args: argparse.Namespace) -> None:
    new = containers.read_any(args.snapshot, CHECKOUT)
    if new.checksums == current.checksums:
        print(f"The engine is {current} already.")
        return
    if edits := local_edits(history, current):
        raise Refusal(f"{git.ENGINE} has local edits: {listed(edits)}. Commit or undo them first.")
    check_fit(current, new, args.downgrade)
    if edits is None:
        print("Git does not hold the engine, so local edits cannot be told. `rollback` would restore them.")
    elif count := git.commits_since_version(CHECKOUT):
        print(f"Commits that changed the engine since its VERSION was raised: {count}. This replaces them.")

    print(f"Building {new} and running its conformance program. This takes minutes.", flush=True)
    source = history.new_folder()
    write_files(new.files, source)
    conformance.check(source, history.new_folder())
    if edits := differing(current.checksums, read_own(history.engine).checksums):
        raise Refusal(f"{git.ENGINE} got local edits during the build: {listed(edits)}. It stays as it is.")
    history.replace(current, new, surface.changelog_line(current, new))
    print(f"Moved the engine from {current.version} to {new.version}. {REBUILD}")


def rollback(history: History, current: Snapshot, args: argparse.Namespace) -> None:
    record = history.last()
    if not record:
        raise Refusal("There is no upgrade to roll back in this checkout.")
    if current.checksums == record.old:
        history.forget_last()
        print(f"The engine is {current} already, as before the last upgrade.")
        return
    if edits := differing(record.new, current.checksums):
        raise Refusal(
            f"{git.ENGINE} has local edits since the upgrade, which a rollback would lose: {listed(edits)}. "
            "Undo them, or commit them and use `upgrade --downgrade REF`."
        )
    history.exchange()
    print(f"Moved the engine from {current.version} back to {record.old_version}. {REBUILD}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summaries = {
        status: "show the engine's version, ABI and local edits",
        pack: "write the engine as a snapshot",
        diff: "list the files and public names that a snapshot adds (+), removes (-) or changes (~)",
        upgrade: "check, build and test a snapshot, and then swap it in",
        rollback: "undo the last upgrade",
    }
    for run, summary in summaries.items():
        command = commands.add_parser(run.__name__, help=summary, description=summary)
        command.set_defaults(run=run)
        if run is pack:
            command.add_argument(
                "out", type=Path, help="a .tar.gz, .tar.xz, .tar or .zip file, or a new folder"
            )
        if run in (diff, upgrade):
            command.add_argument("snapshot", help="an archive, a folder or a git ref")
        if run is upgrade:
            command.add_argument("--downgrade", action="store_true", help="allow an older version")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    history = History(CHECKOUT)
    try:
        with history.held() if args.run is upgrade or history.folder.exists() else nullcontext():
            current = read_own(history.engine)
            if "VERSION" not in current.files:
                raise Refusal(f"{git.ENGINE} is missing, or has no VERSION. Try `git restore {git.ENGINE}`.")
            args.run(history, current, args)
    except BrokenPipeError:
        os._exit(141)
    except (Refusal, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

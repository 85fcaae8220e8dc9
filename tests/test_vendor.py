"""`tools/vendor.py` on a toy engine. `test_engine_builds.py` upgrades the real one."""

import io
import json
import os
import shutil
import sys
import tarfile
from itertools import count

import pytest

from vendor_support import ROOT, Checkout, contents, edit

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")

# Ends the process, with no clean-up, just before its nth change to a file or start of a program.
KILL = """
import os
left = {n}
def watch(event, arguments):
    global left
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    builds = event == "subprocess.Popen" and arguments[0] != "git"
    if writes or builds or event in ("os.rename", "shutil.rmtree", "ctypes.dlopen"):
        left -= 1
        if left < 0:
            os._exit(9)
sys.addaudithook(watch)
"""
NO_EXCHANGE = "import vendoring.history; vendoring.history._exchange_at_once = lambda a, b: False\n"
NO_RENAME = """
import errno, pathlib
def rename(self, target, rename=pathlib.Path.rename):
    if self.name == "ggml":
        raise OSError(errno.EXDEV, "as in a container's image")
    return rename(self, target)
pathlib.Path.rename = rename
"""


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return Checkout.toy(tmp_path_factory.mktemp("vendor") / "a checkout")


@pytest.fixture
def ours(pristine, tmp_path):
    return pristine.copy(tmp_path / "ours")


@pytest.fixture
def theirs(pristine, tmp_path):
    """A checkout whose engine has moved on."""
    other = pristine.copy(tmp_path / "theirs")
    (other.engine / "VERSION").write_text("1.10.0\n")
    (other.engine / "src/kernel.c").write_text("new")
    (other.engine / "src/gone.c").rename(other.engine / "src/came.c")
    edit(
        other.engine / "include/ggml.h", "    GGML_TYPE_F32 = 0,", "    GGML_TYPE_F32 = 0, GGML_TYPE_Q9 = 99,"
    )
    edit(
        other.engine / "include/ggml-graph.h",
        "void ggml_graph_free(ggml_graph *graph);",
        """void ggml_graph_free(ggml_graph* renamed); /* not ggml_commented(void); */
        ggml_status ggml_cosh(ggml_graph *graph, ggml_id x,
                              ggml_id *out);
        const char *ggml_graph_name(const ggml_graph *graph);""",
    )
    edit(other.engine / "include/ggml-cache.h", "ggml_cache_drop_page(", "ggml_cache_return_page(")
    return other


def packed(checkout, name="engine.tar.gz"):
    checkout.output("pack", checkout.root.parent / name)
    return checkout.root.parent / name


def rewritten(archive, change):
    """`change` edits a dict of the members' bytes, where a string stands for a link."""
    with tarfile.open(archive) as source:
        files = {member.name: source.extractfile(member).read() for member in source}
    change(files)
    with tarfile.open(archive, "w:gz") as target:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, str):
                member.type, member.linkname, data = tarfile.SYMTYPE, data, b""
            member.size = len(data)
            target.addfile(member, io.BytesIO(data))
    return archive


@pytest.mark.parametrize("name", ["e.tar.gz", "e.TGZ", "e.tar.xz", "e.tar", "e.zip", "new/folder-1.10.0"])
def test_upgrade_and_rollback_give_the_very_bytes(ours, theirs, name):
    before = ours.state()

    assert "from 1.9.0 to 1.10.0" in ours.output("upgrade", packed(theirs, name))
    assert contents(ours.engine) == contents(theirs.engine)
    assert "Local edits: none\nRollback: to 1.9.0" in ours.output("status")

    ours.output("rollback")
    assert ours.state() == before
    assert ours.git("status", "--porcelain") == ""
    assert "no upgrade to roll back" in ours.refusal("rollback")


def test_a_git_ref_a_checkout_and_a_bare_folder_are_snapshots(ours, theirs):
    theirs.commit()
    ours.git("fetch", str(theirs.root), "HEAD:refs/tags/next")
    expected = ours.output("diff", packed(theirs))
    assert {ours.output("diff", source) for source in ("next", theirs.root, theirs.engine)} == {expected}
    ours.output("upgrade", "next")
    assert contents(ours.engine) == contents(theirs.engine)
    assert "not a file, a folder, or a git ref" in ours.refusal("diff", "--", "--output=x")


def test_diff_and_the_changelog_name_what_came_and_went(ours, theirs):
    assert ours.output("diff", theirs.engine).splitlines()[1:] == [
        "Files:",
        "  + src/came.c",
        "  - src/gone.c",
        *("  ~ VERSION", "  ~ include/ggml-cache.h", "  ~ include/ggml-graph.h", "  ~ include/ggml.h"),
        "  ~ src/kernel.c",
        *("Functions:", "  + ggml_cache_return_page", "  + ggml_graph_name", "  - ggml_cache_drop_page"),
        *("Ops:", "  + ggml_cosh", "Formats:", "  + Q9", "Types: the same", "Constants: the same"),
    ]
    ours.output("upgrade", theirs.engine)
    assert ours.changelog.read_text().splitlines()[2:6] == [
        "## Unreleased",
        "",
        "- Move the engine from 1.9.0 to 1.10.0. Added functions: `ggml_cache_return_page`, "
        "`ggml_graph_name`. Removed functions: `ggml_cache_drop_page`. Added ops: `ggml_cosh`. "
        "Added formats: `Q9`.",
        "- A line.",
    ]


@pytest.mark.parametrize(
    "text",
    [None, b"\xef\xbb\xbf# Log\r\n\r\n## [UNRELEASED]\r\n\r\n## 1.0\r\n", b"# Log", b"# L\xf6g\n\n## 1.0\n"],
)
def test_any_changelog_gets_the_line_and_loses_it_again(ours, theirs, text):
    ours.changelog.write_bytes(text) if text else ours.changelog.unlink()
    (theirs.engine / "VERSION").write_bytes(b"\xef\xbb\xbf1.10.0\r\n")
    ours.output("upgrade", theirs.engine)
    lines = [line for line in ours.changelog.read_bytes().lower().splitlines() if line]
    (index,) = [
        i for i, line in enumerate(lines) if line.startswith(b"- move the engine from 1.9.0 to 1.10.0.")
    ]
    assert b"unreleased" in lines[index - 1]
    ours.output("rollback")
    assert ours.state()[1] == text


def test_packing_repeats_its_bytes_and_leaves_out_build_folders(ours):
    first = packed(ours).read_bytes()
    (ours.engine / "build").mkdir()
    (ours.engine / "build/CMakeCache.txt").touch()
    os.utime(ours.engine / "VERSION", (0, 0))
    assert packed(ours).read_bytes() == first
    assert "exists" in ours.refusal("pack", ours.root / "src")
    assert "inside the engine's folder" in ours.refusal("pack", ours.engine / "e.zip")


def test_a_released_snapshot_still_opens(ours):
    assert "-> 0.3.0 (ABI 1)" in ours.output("diff", ROOT / "tests/released/snapshot-1.tar.gz")


@pytest.mark.parametrize("change", ["edit", "add", "remove"])
def test_local_edits_are_refused_until_they_are_committed(ours, theirs, change):
    path = ours.engine / ("src/mine.c" if change == "add" else "src/kernel.c")
    path.unlink() if change == "remove" else path.write_text("mine")
    assert f"local edits: src/{path.name}" in ours.refusal("upgrade", theirs.engine)
    assert f"Local edits: 1\n  src/{path.name}" in ours.output("status")
    ours.commit()
    assert "since its VERSION was raised: 1" in ours.output("upgrade", theirs.engine)


def test_upgrades_stack_and_edits_after_one_are_kept(ours, theirs):
    first = ours.state()
    ours.output("upgrade", theirs.engine)
    second = ours.state()
    (theirs.engine / "VERSION").write_text("2.0.0")
    ours.output("upgrade", theirs.engine)
    assert "already" in ours.output("upgrade", theirs.engine)

    (ours.engine / "src/kernel.c").write_text("mine")
    assert "src/kernel.c" in ours.refusal("rollback")
    (ours.engine / "src/kernel.c").write_text("new")
    for state in (second, first):
        ours.output("rollback")
        assert ours.state() == state


def test_what_builds_and_editors_leave_stays_where_it_is(ours, theirs):
    for command, folder in ((["upgrade", theirs.engine], "build-a"), (["rollback"], "build-b")):
        (ours.engine / folder).mkdir()
        (ours.engine / folder / "CMakeCache.txt").touch()
        (ours.engine / f"src/.{folder}.swp").touch()
        (ours.engine / f"{folder}.json").symlink_to(f"{folder}/CMakeCache.txt")
        assert "Local edits: none" in ours.output("status")
        ours.output(*command)
    assert len([name for name in contents(ours.engine) if "build-" in name]) == 6
    (ours.engine / "CMakeCache.txt").touch()
    assert "built among the sources" in ours.refusal("pack", ours.root / "e.zip")


def test_the_changelog_follows_repeated_moves_and_keeps_released_lines(ours, theirs, pristine):
    for source in (theirs, pristine, theirs):
        ours.output("upgrade", "--downgrade", source.engine)
    assert ours.changelog.read_text().count("- Move") == 3
    ours.output("rollback")
    assert ours.changelog.read_text().splitlines()[4].startswith("- Move the engine from 1.10.0 to 1.9.0")
    edit(ours.changelog, "## Unreleased", "## 2.0")
    ours.output("rollback")
    assert ours.changelog.read_text().count("- Move") == 2
    ours.git("checkout", ".")
    ours.git("clean", "-fd")
    assert "already, as before" in ours.output("rollback")


def test_a_checkout_without_git_upgrades_and_says_what_it_cannot_tell(ours, theirs):
    shutil.rmtree(ours.root / ".git")
    assert "local edits cannot be told" in ours.output("upgrade", theirs.engine)
    (ours.engine / "src/kernel.c").write_text("mine")
    assert "local edits: src/kernel.c" in ours.refusal("upgrade", theirs.engine)


def test_only_the_files_that_differ_look_new_to_a_build(ours, theirs):
    for command in (["upgrade", theirs.engine], ["rollback"]):
        for path in ours.root.glob("vendor/**/*"):
            os.utime(path, (1000, 1000))
        ours.output(*command)
        assert (ours.engine / "src/kernel.c").stat().st_mtime > 1000
        assert (ours.engine / "CMakeLists.txt").stat().st_mtime == 1000


def manifest_with(**fields):
    return lambda files: files.update(
        {"SNAPSHOT.json": json.dumps(json.loads(files["SNAPSHOT.json"]) | fields).encode()}
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda files: files.update({"src/kernel.c": b"other"}), "checksums: src/kernel.c (changed)"),
        (lambda files: files.pop("src/came.c"), "checksums: src/came.c (missing)"),
        (lambda files: files.update({"extra": b""}), "checksums: extra (added)"),
        (lambda files: files.pop("SNAPSHOT.json"), "no checksums"),
        (lambda files: files.update({"SNAPSHOT.json": b"[]"}), "is damaged"),
        (manifest_with(format=2), "snapshot format 2"),
        (manifest_with(version="3.0.0"), "says that it is 3.0.0"),
        (lambda files: files.update({"../escaped": b""}), "'../escaped', which is a path outside"),
        (lambda files: files.update({"src/../../escaped": b""}), "outside"),
        (lambda files: files.update({"/escaped": b""}), "outside"),
        (lambda files: files.update({"..\\escaped": b""}), "outside"),
        (lambda files: files.update({"src/link": "../.."}), "not a plain file"),
        (lambda files: files.update({f"f{i}": b"" for i in range(20_000)}), "too large"),
    ],
)
def test_a_bad_archive_is_refused(ours, theirs, change, message):
    assert message in ours.refusal("upgrade", rewritten(packed(theirs), change))
    assert not list(ours.root.parent.rglob("*escaped"))


@pytest.mark.parametrize("name", ["e.tar.gz", "e.tar.xz", "e.zip"])
def test_a_cut_archive_is_refused(ours, theirs, name):
    archive = packed(theirs, name)
    whole = archive.read_bytes()
    for length in (0, 30, len(whole) // 2, len(whole) - 1):
        archive.write_bytes(whole[:length])
        assert "cut short" in ours.refusal("upgrade", archive)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("include/ggml.h", "#define GGML_ABI ", "#define GGML_ABI 7", "has ABI 7"),
        ("include/ggml-graph.h", "ggml_silu(ggml_graph *graph,", "ggml_silu(int a,", "src/ uses: ggml_silu"),
        ("include/ggml.h", "GGML_MAX_DIMS 4", "GGML_MAX_DIMS 5", "src/ uses: GGML_MAX_DIMS"),
        ("include/ggml.h", "typedef int32_t ggml_type", "typedef int64_t ggml_type", "src/ uses: ggml_type"),
        ("include/ggml.h", "    GGML_ERROR_IO,\n", "", "GGML_ERROR_MEMORY"),
        ("VERSION", "1.10.0", "1.9.0", "Raise its VERSION"),
        ("VERSION", "1.10.0", "1.8.12", "older than 1.9.0"),
        ("VERSION", "1.10.0", "v2", "must be X.Y.Z"),
        ("CMakeLists.txt", "project(", "broken(", "does not configure"),
        ("CMakeLists.txt", "kernel.c", "absent.c", "does not build"),
        ("CMakeLists.txt", "enable_testing()", "", "fails its conformance"),
        ("tests/conformance.cmake", "", 'message(FATAL_ERROR "Q9 is wrong")', "Q9 is wrong"),
    ],
)
def test_an_unfit_engine_is_refused(ours, theirs, name, old, new, message):
    edit(theirs.engine / name, old, new)
    assert message in ours.refusal("upgrade", theirs.engine)


def test_an_older_version_is_taken_when_asked(ours, theirs):
    (theirs.engine / "VERSION").write_text("1.8.0")
    ours.output("upgrade", "--downgrade", theirs.engine)
    assert contents(ours.engine) == contents(theirs.engine)


def test_the_build_is_no_gap_for_an_edit_or_a_second_run(ours, theirs):
    second_run = f'execute_process(COMMAND "{sys.executable}" "{ours.root}/tools/vendor.py" rollback'
    (theirs.engine / "tests/conformance.cmake").write_text(
        f'{second_run} ERROR_FILE "{ours.engine}/src/kernel.c")'
    )
    assert "during the build: src/kernel.c" in ours.run("upgrade", theirs.engine).stderr
    assert "Another vendor.py is at work" in (ours.engine / "src/kernel.c").read_text()


@pytest.mark.parametrize("command", ["diff", "upgrade"])
def test_upstream_is_another_engine(ours, tmp_path, command):
    for name in ("include/ggml.h", "include/ggml-backend.h", "src/ggml.c", "CMakeLists.txt"):
        (tmp_path / "up/ggml" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "up/ggml" / name).write_text("struct ggml_context;")
    archive = shutil.make_archive(tmp_path / "up", "gztar", tmp_path, "up")
    for source in (tmp_path / "up", tmp_path / "up/ggml", archive):
        assert "upstream ggml, which is another engine" in ours.refusal(command, source)
    assert "no snapshot of this engine" in ours.refusal(command, ours.root / "src")


@pytest.mark.parametrize(
    ("command", "prelude"),
    [("upgrade", ""), ("upgrade", NO_EXCHANGE), ("rollback", ""), ("rollback", NO_EXCHANGE + NO_RENAME)],
    ids=["upgrade", "upgrade-by-renames", "rollback", "rollback-by-copying"],
)
def test_a_kill_at_any_step_leaves_one_whole_tree(ours, theirs, tmp_path, command, prelude):
    for checkout in (ours, theirs):  # fewer files are fewer steps
        for header in checkout.engine.glob("include/ggml-[!p]*"):
            header.unlink()
    ours.commit()
    old = ours.state()
    upgraded = ours.copy(tmp_path / "upgraded")
    upgraded.output("upgrade", theirs.engine)
    new = upgraded.state()
    arguments, start = (
        (["upgrade", theirs.engine], ours) if command == "upgrade" else (["rollback"], upgraded)
    )

    outcomes = set()
    for n in count():
        victim = start.copy(tmp_path / f"victim{n}")
        process = victim.run(*arguments, prelude=prelude + KILL.format(n=n))
        if process.returncode == 0:
            break
        assert process.returncode == 9, process.stderr
        if not prelude:
            assert contents(victim.engine) in (old[0], new[0])
        elif command == "upgrade" and not victim.engine.exists():
            victim.git("checkout", "vendor/ggml")  # the repair that a user would try
        can_roll_back = "Rollback" in victim.output("status")  # any command finishes what was left
        assert victim.state() == (new if can_roll_back else old)
        outcomes.add(can_roll_back)
    assert outcomes == {False, True}

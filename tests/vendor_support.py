"""Checkouts for `tools/vendor.py` to work on."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

# It has the real headers, and a conformance program that takes no compiler.
TOY_CMAKE = """
cmake_minimum_required(VERSION 3.18)
project(ggml NONE)
enable_testing()
add_custom_target(library ALL ${CMAKE_COMMAND} -E cat ${PROJECT_SOURCE_DIR}/src/kernel.c)
add_test(NAME conformance COMMAND ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/tests/conformance.cmake)
"""


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


class Checkout:
    def __init__(self, root):
        self.root = root
        self.engine = root / "vendor/ggml"
        self.changelog = root / "CHANGELOG.md"

    @classmethod
    def of(cls, root, names):
        """A repository with these parts of the real one."""
        for name in ["tools/vendor.py", "tools/vendoring", *names]:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            if (ROOT / name).is_dir():
                shutil.copytree(
                    ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__", "*.so")
                )
            else:
                shutil.copy(ROOT / name, root / name)
        checkout = cls(root)
        checkout.git("init")
        checkout.commit()
        return checkout

    @classmethod
    def toy(cls, root):
        files = {"CMakeLists.txt": TOY_CMAKE, "VERSION": "1.9.0\n", "src/kernel.c": "old", "src/gone.c": ""}
        for name, text in {**files, "tests/conformance.cmake": ""}.items():
            (root / "vendor/ggml" / name).parent.mkdir(parents=True, exist_ok=True)
            (root / "vendor/ggml" / name).write_text(text)
        (root / "CHANGELOG.md").write_text("# Changelog\n\n## Unreleased\n\n- A line.\n\n## 1.0\n")
        return cls.of(root, ["vendor/ggml/include", "src/bindings", ".gitignore"])

    def copy(self, root):
        return Checkout(shutil.copytree(self.root, root))

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        command = ["git", *identity, *arguments]
        return subprocess.run(command, cwd=self.root, check=True, capture_output=True, text=True).stdout

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-m", "A change")

    def run(self, *arguments, prelude="", **environment):
        """`prelude` is Python that runs first, in the tool's process."""
        tool = self.root / "tools/vendor.py"
        code = f"import sys; sys.path[0] = {str(tool.parent)!r}; import vendor\n{prelude}\nvendor.main()"
        command = [sys.executable, "-S", *(["-c", code] if prelude else [tool]), *arguments]
        # An environment that is not activated has its cmake beside its Python.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = {**os.environ, "PATH": path, **environment}
        return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)

    def output(self, *arguments, **options):
        process = self.run(*arguments, **options)
        assert process.returncode == 0, process.stderr
        return process.stdout

    def state(self):
        return contents(self.engine), self.changelog.read_bytes() if self.changelog.exists() else None

    def refusal(self, *arguments, **options):
        """What it says, having changed nothing."""
        before = self.state()
        process = self.run(*arguments, **options)
        assert process.returncode == 1 and process.stderr.startswith("error: "), process.stderr
        assert self.state() == before
        return process.stderr

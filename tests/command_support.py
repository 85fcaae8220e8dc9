import io
import sys

from llama_cpp import cli


def command_runner(capsys, monkeypatch):
    """For a fixture that runs the command here, and gives its status, standard output and standard error."""

    def run(*args, stdin=b"", terminal=False):
        source = io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8")
        source.isatty = lambda: terminal
        monkeypatch.setattr(sys, "stdin", source)
        try:
            status = cli.main([str(arg) for arg in args])
        except SystemExit as leaving:
            status = leaving.code
        return status, *capsys.readouterr()

    return run

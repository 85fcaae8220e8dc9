"""Runs `ray_cases.py` in a process of its own, since Ray's threads outlive its shutdown."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from build_support import run

# It skips the libraries' destructors, which those threads may race with.
PYTEST = "import os, sys, pytest; status = pytest.main(); sys.stdout.flush(); os._exit(status)"


@pytest.mark.clients
@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
def test_batch_jobs_and_replicas_on_a_cluster():
    cases = Path(__file__).with_name("ray_cases.py")
    report = run(sys.executable, "-c", PYTEST, "-q", "-p", "no:cacheprovider", cases).stdout
    assert re.search(r"\d+ passed", report) and "skipped" not in report

"""The manual names all that is public, and its links lead somewhere."""

import dataclasses
import re
from pathlib import Path

import pytest

import llama_cpp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("vendor/ggml/**/README.md"))]
WORDS = {word for page in PAGES for word in re.findall(r"\w+", page.read_text(encoding="utf-8"))}


def public_names():
    for name in llama_cpp.__all__:
        value = getattr(llama_cpp, name)
        if isinstance(value, int):  # constants are listed by family
            continue
        yield name
        if isinstance(value, type):
            own = [vars(kind) for kind in value.__mro__ if kind.__module__.startswith("llama_cpp")]
            fields = (
                [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            )
            members = [*fields, *(member for names in own for member in names)]
            yield from (
                member.replace("get_", "set_") if value is llama_cpp.Batch and member != "get_one" else member
                for member in members
                if not member.startswith("_")
            )


def test_every_public_name_is_in_the_manual():
    assert set(public_names()) - WORDS == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                anchor
            )

"""`Llama.from_pretrained`, against the stand-in for the hub."""

import pytest
from huggingface_hub import constants

from llama_cpp import Llama
from mock_hub import MockHub
from tiny_models import write_llama

REPO = "owner/tiny-GGUF"


@pytest.fixture
def hub(monkeypatch, tmp_path, tiny_gguf):
    hub = MockHub()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "parts").mkdir()
    write_llama(tmp_path / "parts/tiny-F32.gguf", split_max_tensors=12)
    files = {f"F32/{part.name}": part.read_bytes() for part in (tmp_path / "parts").iterdir()}
    whole = tiny_gguf.read_bytes()
    hub.publish(REPO, files | {"tiny-Q8_0.gguf": whole, "tiny-Q4_K_M.gguf": whole, "README.md": b"Hello"})
    yield hub
    hub.stop()


@pytest.mark.parametrize("listing_status", [200, 403])
@pytest.mark.parametrize(
    ("filename", "expected"),
    [("*q8_0.gguf", "tiny-Q8_0.gguf"), ("tiny-Q8_0.gguf",) * 2, (None, "tiny-Q4_K_M.gguf")],
)
def test_one_file_is_fetched_and_then_opens_offline(hub, monkeypatch, listing_status, filename, expected):
    hub.listing_status = listing_status
    llm = Llama.from_pretrained(repo_id=REPO, filename=filename, n_ctx=77)
    assert llm.model_path.endswith(expected) and llm.n_ctx() == 77
    assert hub.downloads == [expected]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Llama.from_pretrained(REPO, filename).model_path == llm.model_path


def test_a_local_folder_gets_all_parts_and_additional_files(hub, tmp_path):
    llm = Llama.from_pretrained(REPO, "F32/*", ["*.md"], local_dir=tmp_path / "mine")
    assert llm.model_path == str(tmp_path / "mine/F32/tiny-F32-00001-of-00002.gguf")
    assert (tmp_path / "mine/README.md").read_text() == "Hello"


@pytest.mark.parametrize("pattern", ["*.gguf", "*Q2_K*"])
def test_a_pattern_must_match_one_model(hub, pattern):
    with pytest.raises(ValueError, match=r"tiny-Q4_K_M\.gguf, tiny-Q8_0\.gguf"):
        Llama.from_pretrained(REPO, pattern)
    assert hub.downloads == []

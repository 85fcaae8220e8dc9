"""Hub sources, against a hub of our own. Choosing and fetching never look inside a GGUF."""

import os
import shutil
import subprocess
import sys
import time

import gguf
import pytest
from huggingface_hub import constants, hf_hub_download

from hf_models import edit_json, make_llama
from llama_cpp import Model
from llama_cpp.errors import ArgumentError, DownloadError, ModelNotFoundError, UnsupportedError
from llama_cpp.sources import convert_source, resolve
from llama_cpp.sources.hub import Repository
from mock_hub import MockHub

REPO = "owner/tiny-GGUF"
PLAIN = "owner/tiny"
PARTS = [f"Q6_K/tiny-Q6_K-0000{n}-of-00002.gguf" for n in (1, 2)]
GGUFS = {
    name: name.encode()
    for name in ("README.md", "mmproj-Q4_K_M.gguf", "tiny-Q4_K_M.gguf", "tiny-Q8_0.gguf", "odd.gguf", *PARTS)
}
RESOLVE = "import sys; from llama_cpp.sources import resolve; print(resolve(sys.argv[1]))"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def hub(monkeypatch, tmp_path, cache):
    """Points this process and its children at the mock, with an empty cache and no stored token."""
    hub = MockHub()
    for name, value in {"HF_HUB_CACHE": str(cache), "HF_TOKEN_PATH": str(tmp_path / "token")}.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    hub.publish(REPO, GGUFS)
    yield hub
    hub.stop()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return make_llama(tmp_path_factory.mktemp("sharded"), max_shard_size="200KB")


def start(source, prelude=""):
    command = [sys.executable, "-c", prelude + RESOLVE, source]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def key(path, name):
    return gguf.GGUFReader(path).fields[name].contents()


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("", ["tiny-Q4_K_M.gguf"]),
        (":q8_0", ["tiny-Q8_0.gguf"]),
        (":ODD.gguf", ["odd.gguf"]),
        (":Q6_K", PARTS),
        (f":{PARTS[1]}", PARTS),
        (":tiny-Q6_K-00002-of-00002.gguf", PARTS),
    ],
)
def test_only_the_chosen_model_is_downloaded(hub, suffix, expected):
    path = resolve(REPO + suffix)
    assert hub.downloads == expected
    assert path.as_posix().endswith(expected[0])
    assert path.read_text() == expected[0]


def test_a_split_model_runs_from_the_cache(hub, tmp_path, tiny_gguf):
    from test_sources import split

    hub.publish("owner/split", split(tiny_gguf, tmp_path / "parts")[0].parent)
    with Model("owner/split") as fetched, Model(tiny_gguf) as whole:
        assert (fetched.eval([1, 2, 3]) == whole.eval([1, 2, 3])).all()


def test_a_missing_part_is_named_before_any_download(hub):
    hub.publish(REPO, {PARTS[0]: b"x"})
    with pytest.raises(ModelNotFoundError, match=PARTS[1]):
        resolve(REPO)
    assert not hub.downloads


def test_several_matches_and_none_list_the_models(hub):
    with pytest.raises(ArgumentError, match=r"tiny-Q4_K_M\.gguf, tiny-Q8_0\.gguf"):
        resolve(f"{REPO}:tiny")
    with pytest.raises(ModelNotFoundError, match=r"'Q2_K'.*tiny-Q8_0\.gguf"):
        resolve(f"{REPO}:Q2_K")


def test_a_local_path_wins_over_a_hub_id(hub, tmp_path, monkeypatch):
    (tmp_path / REPO).mkdir(parents=True)
    (tmp_path / REPO / "mine-Q8_0.gguf").write_text("mine")
    monkeypatch.chdir(tmp_path)
    assert resolve(REPO).read_text() == resolve(f"{REPO}:Q8_0").read_text() == "mine"
    with pytest.raises(FileNotFoundError):
        resolve("owner/absent.gguf")
    assert not hub.requests


def test_cache_dir_holds_everything(hub, tmp_path, cache, checkpoint):
    hub.publish(PLAIN, checkpoint)
    for source in (REPO, PLAIN):
        assert resolve(source, cache_dir=tmp_path / "other").is_relative_to(tmp_path / "other")
    assert not cache.exists()


def test_a_warm_start_is_silent_and_needs_neither_the_network_nor_its_libraries(hub, checkpoint):
    hub.publish(PLAIN, checkpoint)
    paths = [resolve(REPO), resolve(f"{REPO}:Q8_0"), resolve(PLAIN)]
    hub.requests.clear()
    script = (
        "import sys; from llama_cpp.sources import resolve\n"
        "for source in sys.argv[1:]: print(resolve(source))\n"
        "print({'huggingface_hub.file_download', 'filelock', 'gguf', 'tqdm', 'tokenizers', 'ssl'}"
        " & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, REPO, f"{REPO}:q8_0", PLAIN]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == [*map(str, paths), "set()"]
    assert (result.stderr, hub.requests) == ("", [])


def test_one_cached_type_does_not_become_the_default(hub):
    resolve(f"{REPO}:Q8_0")
    assert resolve(REPO).name == "tiny-Q4_K_M.gguf"


def test_a_deleted_file_is_fetched_again(hub):
    path = resolve(f"{REPO}:Q6_K")
    second = path.parent.parent / PARTS[1]
    second.resolve().unlink()
    resolve(f"{REPO}:Q6_K")
    assert second.read_text() == PARTS[1]


def test_revisions(hub):
    first = hub.publish(PLAIN, {"m.gguf": b"first"})
    hub.publish(PLAIN, {"m.gguf": b"proposed"}, branch="refs/pr/1")
    assert resolve(PLAIN).read_text() == "first"
    assert resolve(PLAIN, revision="refs/pr/1").read_text() == "proposed"

    hub.publish(PLAIN, {"m.gguf": b"second"})
    assert resolve(PLAIN).read_text() == "first"
    assert resolve(PLAIN, revision="main").read_text() == "second"
    assert resolve(PLAIN).read_text() == "second"
    assert resolve(PLAIN, revision=first).read_text() == "first"
    with pytest.raises(ModelNotFoundError, match="has no revision 'v9'"):
        resolve(PLAIN, revision="v9")


def test_all_files_come_from_the_listed_commit_when_the_branch_has_moved(hub, checkpoint, monkeypatch):
    hub.listed_commit = hub.publish(PLAIN, checkpoint)
    hub.publish(PLAIN, {path.name: b"newer" for path in checkpoint.iterdir()})
    assert resolve(PLAIN).parent.name == hub.listed_commit
    assert len(hub.downloads) == len(set(hub.downloads))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve(f"{PLAIN}:F16").parent.name == hub.listed_commit


@pytest.mark.parametrize("status", [403, 404])
def test_a_mirror_that_gives_files_by_branch_alone(hub, status):
    hub.commit_status = status
    assert resolve(REPO).read_bytes() == b"tiny-Q4_K_M.gguf"
    hub.listed_commit = hub.repos[REPO].branches["main"]
    hub.publish(REPO, GGUFS)
    with pytest.raises(DownloadError, match="changed while it was being downloaded"):
        resolve(f"{REPO}:Q8_0")


def test_a_cached_branch_opens_when_the_hub_never_answers(hub, monkeypatch):
    path = resolve(REPO, revision="main")
    hub.silent = True
    monkeypatch.setattr("llama_cpp.sources.choice.RECHECK_SECONDS", 0.1)
    assert resolve(REPO, revision="main") == path


@pytest.mark.parametrize("how", ["stopped", "offline"])
def test_without_the_hub_the_cache_serves(hub, checkpoint, monkeypatch, tmp_path, how):
    hub.publish(PLAIN, checkpoint)
    resolve(PLAIN)
    fetched_by_others = hf_hub_download(REPO, "tiny-Q8_0.gguf")
    hf_hub_download(REPO, PARTS[0])
    if how == "stopped":
        hub.stop()
    else:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert str(resolve(REPO)) == fetched_by_others
    assert key(resolve(f"{PLAIN}:F16"), "general.file_type") == gguf.LlamaFileType.MOSTLY_F16
    convert_source(PLAIN, tmp_path / "out.gguf", "F32")
    assert key(tmp_path / "out.gguf", "general.file_type") == gguf.LlamaFileType.ALL_F32
    for absent in (f"{REPO}:Q4_K_M", f"{REPO}:Q6_K", f"{REPO}:odd.gguf", "owner/other"):
        with pytest.raises(DownloadError, match=r"not in the cache.*could not be reached"):
            resolve(absent)


def test_a_gated_repository_is_explained_and_opens_with_a_token(hub):
    hub.publish(PLAIN, {"m.gguf": b"x"}, token="letmein")
    for source in (PLAIN, f"{PLAIN}:m.gguf"):
        with pytest.raises(DownloadError, match=f"is gated. Ask for access at {hub.url}/{PLAIN}.*token="):
            resolve(source)
    assert resolve(PLAIN, token="letmein").read_text() == "x"


def test_a_missing_or_private_repository_is_explained(hub):
    hub.publish(PLAIN, {"m.gguf": b"x"}, token="letmein", private=True)
    for source in ("owner/absent", "owner/a--b", PLAIN):
        with pytest.raises(ModelNotFoundError, match=r"neither a local path nor a repository.*private"):
            resolve(source)
    assert resolve(PLAIN, token="letmein").read_text() == "x"


def test_a_file_by_name_needs_no_listing(hub):
    assert resolve(f"{REPO}:odd.gguf").read_text() == "odd.gguf"
    assert ("GET", "listing") not in hub.requests


@pytest.mark.parametrize("status", [401, 403, 404, 501])
def test_a_mirror_that_will_not_list(hub, checkpoint, status):
    hub.publish(PLAIN, checkpoint)
    hub.listing_status, hub.plain_errors = status, True
    assert resolve(REPO).name == "tiny-Q4_K_M.gguf"
    assert resolve(f"{REPO}:q8_0").name == "tiny-Q8_0.gguf"
    assert resolve(f"{REPO}:{PARTS[0]}").read_text() == PARTS[0]
    assert "<|im_start|>" in key(resolve(PLAIN), "tokenizer.chat_template")


@pytest.mark.parametrize("listing_status", [200, 401, 403, 404])
def test_a_wrong_revision_is_named_when_the_hub_gives_no_reason(hub, listing_status):
    hub.listing_status, hub.plain_errors = listing_status, True
    for source in (REPO, f"{REPO}:odd.gguf"):
        with pytest.raises(
            DownloadError if listing_status in (401, 403) else ModelNotFoundError, match="revision 'v9'"
        ):
            resolve(source, revision="v9")


def test_a_mirror_without_the_model_says_how_to_name_a_file(hub):
    hub.listing_status, hub.plain_errors = 404, True
    with pytest.raises(ModelNotFoundError, match=f"HTTP 404.*{REPO}:FILE.gguf"):
        resolve(f"{REPO}:Q6_K")


@pytest.mark.parametrize("listing_status", [200, 403])
def test_a_file_that_fails_is_not_taken_for_absent(hub, checkpoint, listing_status):
    hub.publish(PLAIN, checkpoint)
    hub.listing_status, hub.broken_files = listing_status, {"chat_template.jinja"}
    with pytest.raises(DownloadError, match="HTTP 501"):
        resolve(PLAIN)


def test_safetensors_are_converted_once_for_each_revision(hub, checkpoint, tmp_path, capfd):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    (folder / "consolidated.safetensors").write_text("the same weights under other names")
    hub.publish(PLAIN, folder)
    first = resolve(PLAIN)
    assert capfd.readouterr().err.count("Converting tiny to Q8_0") == 1
    assert "consolidated.safetensors" not in hub.downloads
    assert resolve(PLAIN) == resolve(f"{PLAIN}:Q8_0") == resolve(PLAIN, revision="main") == first
    assert capfd.readouterr() == ("", "")

    edit_json(folder / "config.json", max_position_embeddings=99)
    hub.publish(PLAIN, folder)
    assert key(resolve(PLAIN, revision="main"), "llama.context_length") == 99
    assert key(first, "llama.context_length") == 512


def test_what_cannot_be_converted_is_refused_before_its_weights_are_fetched(hub):
    hub.publish(PLAIN, {"config.json": b'{"model_type": "mamba"}', "model.safetensors": b"large"})
    with pytest.raises(UnsupportedError, match="IQ3_M"):
        resolve(f"{PLAIN}:IQ3_M")
    with pytest.raises(UnsupportedError, match="mamba"):
        resolve(PLAIN)
    assert hub.downloads == ["config.json"]


def test_convert_source_is_quiet_without_progress(hub, checkpoint, tmp_path, capfd):
    hub.publish(PLAIN, checkpoint)
    convert_source(f"{PLAIN}:bf16", tmp_path / "out.gguf")
    assert capfd.readouterr() == ("", "")
    assert key(tmp_path / "out.gguf", "general.file_type") == gguf.LlamaFileType.MOSTLY_BF16
    assert key(tmp_path / "out.gguf", "general.name") == "tiny"
    with pytest.raises(ModelNotFoundError, match="no safetensors"):
        convert_source(REPO, tmp_path / "out.gguf")


def start_stalled_download(hub, cache):
    earlier = set(cache.rglob("*.incomplete"))
    hub.stalled.clear()
    child = start(REPO)
    assert hub.stalled.wait(120), child.communicate()
    while not set(cache.rglob("*.incomplete")) - earlier:
        time.sleep(0.01)
    return child


def test_killed_downloads_leave_no_model_and_do_not_pile_up(hub, cache):
    hub.stalled_file = "tiny-Q4_K_M.gguf"
    for _ in range(2):
        child = start_stalled_download(hub, cache)
        child.kill()
        child.communicate()
        assert not list(cache.rglob("*.gguf"))
        assert len(list(cache.rglob("*.incomplete"))) == 1
    hub.stalled_file = None
    assert resolve(REPO).read_text() == "tiny-Q4_K_M.gguf"
    assert not list(cache.rglob("*.incomplete"))


def test_a_download_in_another_process_is_left_alone(hub, cache):
    hub.stalled_file = "tiny-Q4_K_M.gguf"
    child = start_stalled_download(hub, cache)
    resolve(f"{REPO}:Q8_0")
    hub.resume.set()
    output, errors = child.communicate()
    assert output.strip() == str(resolve(REPO)), errors


def test_two_processes_at_once_download_and_convert_once(hub, checkpoint):
    hub.publish(PLAIN, checkpoint)
    outputs, errors = zip(*[child.communicate() for child in [start(PLAIN), start(PLAIN)]], strict=True)
    assert outputs[0] == outputs[1] == f"{resolve(PLAIN)}\n", errors
    assert "".join(errors).count("Converting") == 1
    assert len(hub.downloads) == len(set(hub.downloads))


def test_a_download_that_fills_the_disk(hub, cache):
    content = os.urandom(200_000)
    hub.publish(PLAIN, {"m.gguf": content})
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)); "
    assert "FileAccessError: Cannot write" in start(PLAIN, limit).communicate()[1]
    assert not list(cache.rglob("*.gguf"))
    assert resolve(PLAIN).read_bytes() == content


def test_the_branch_is_noted_once_as_soon_as_a_file_is_there(hub, cache):
    repository = Repository(REPO, None, None, cache)
    commit, ref = repository.listing([]).commit, repository.cache / "refs/main"
    with pytest.raises(ModelNotFoundError):
        repository.download([PARTS[0], "absent.gguf"], commit, progress=False)
    assert ref.read_text() == commit
    os.utime(ref, (0, 0))
    repository.download(PARTS, commit, progress=False)
    assert ref.stat().st_mtime == 0

"""Local sources. Choosing among GGUFs never looks inside them, so most here are empty."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import pytest

from hf_models import edit_json
from llama_cpp import Model
from llama_cpp.errors import (
    ArgumentError,
    ArgumentTypeError,
    FileAccessError,
    ModelFileError,
    ModelNotFoundError,
    UnsupportedError,
)
from llama_cpp.safe_files import replacing
from llama_cpp.sources import convert_source, resolve


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def split(source, folder):
    """Write `source` again in parts of eight tensors, with the gguf package."""
    folder.mkdir()
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(folder / "tiny.gguf", "llama", split_max_tensors=8)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.iterdir())


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def files_under(folder):
    """All but the one lock that stays in a folder of conversions."""
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")


@pytest.mark.parametrize("name", ["m.gguf", "no-extension", "with:colon", "mmproj.gguf", "模型 1.GGUF"])
def test_every_spelling_of_a_path_is_the_same_file(tmp_path, monkeypatch, name):
    path = fill(tmp_path, name) / name
    (tmp_path / "link").symlink_to(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for source in (path, str(path), name, f"./{name}", f"~/{name}", type(path)("~", name), "link"):
        assert resolve(source).samefile(path)


def test_links_to_a_part_find_the_other_parts(tmp_path, tiny_gguf):
    parts = split(tiny_gguf, tmp_path / "parts")
    snapshot, elsewhere = tmp_path / "snapshot", tmp_path / "elsewhere"
    snapshot.mkdir()
    elsewhere.mkdir()
    for number, part in enumerate(parts):  # as in the hub's cache
        shutil.copy(part, tmp_path / f"blob{number}")
        (snapshot / part.name).symlink_to(f"../blob{number}")
    (tmp_path / "renamed.gguf").symlink_to(parts[1])
    (tmp_path / "through").symlink_to(snapshot / parts[1].name)
    (elsewhere / parts[1].name).symlink_to(parts[1])
    links = [
        tmp_path / "renamed.gguf",
        tmp_path / "through",
        snapshot / parts[1].name,
        elsewhere / parts[1].name,
    ]

    with Model(tiny_gguf) as whole:
        expected = whole.eval([1, 2, 3])
    for source in (*links, snapshot, elsewhere):
        with Model(source) as model:
            assert (model.eval([1, 2, 3]) == expected).all()

    parts[0].unlink()
    with pytest.raises(ModelNotFoundError, match=parts[0].name):
        Model(tmp_path / "renamed.gguf")


@pytest.mark.parametrize(
    ("names", "suffix", "expected"),
    [
        ("m-Q8_0.gguf m-Q4_K_M.gguf m-F16.gguf", "", "m-Q4_K_M.gguf"),
        ("m.q8_0.gguf m.q4_k_s.gguf", "", "m.q8_0.gguf"),
        ("m-F16.gguf mmproj-m-Q8_0.gguf ._m-F16.gguf notes.txt", "", "m-F16.gguf"),
        ("m-F16.gguf m-BF16.gguf m-MMPROJ-F16.gguf", ":f16", "m-F16.gguf"),
        ("m-Q4_K.gguf m-Q4_K_M.gguf m-IQ4_K.gguf", ":Q4_K", "m-Q4_K.gguf"),
        ("m_Q4_0.GGUF m_Q4_0_4_4.gguf", ":Q4_0", "m_Q4_0.GGUF"),
        ("a-Q8_0.gguf b-Q8_0.gguf", ":B-q8_0.gguf", "b-Q8_0.gguf"),
        ("a-Q8_0.gguf big-a-Q8_0.gguf", ":a-Q8_0", "a-Q8_0.gguf"),
        ("m.gguf M.gguf", ":M.gguf", "M.gguf"),
        ("weights m.gguf", ":weights", "weights"),
        ("m-00001-of-00002.gguf m-00002-of-00002.gguf", "", "m-00001-of-00002.gguf"),
        ("Q6_K/m.gguf Q2_K/m.gguf", ":q6_k", "Q6_K/m.gguf"),
        ("m-F16.gguf model.safetensors", "", "m-F16.gguf"),
        ("m-F16.gguf m-Q8_0.gguf/readme", "/", "m-F16.gguf"),
    ],
)
def test_the_choice_in_a_folder(tmp_path, names, suffix, expected):
    fill(tmp_path, *names.split())
    assert resolve(f"{tmp_path}{suffix}") == tmp_path / expected


@pytest.mark.parametrize(
    ("names", "suffix", "error", "message"),
    [
        ("a-Q8_0.gguf b-Q8_0.gguf c-F16.gguf", "", ArgumentError, "models: a-Q8_0.gguf, b-Q8_0.gguf. Name"),
        ("m-Q2_K.gguf m-F16.gguf", "", ArgumentError, "m-F16.gguf, m-Q2_K.gguf"),
        ("m-Q4_K_M.gguf", ":Q4_K", ModelNotFoundError, "matches 'Q4_K'. It has: m-Q4_K_M.gguf"),
        ("m-Q4_K_M.gguf", ":K_M", ModelNotFoundError, "matches 'K_M'"),
        ("m-Q4_K_M.gguf", ":.*", ModelNotFoundError, "matches"),
        ("mmproj-F16.gguf", "", ModelNotFoundError, "no GGUF model and no safetensors"),
        ("", "", ModelNotFoundError, "no GGUF model and no safetensors"),
        ("config.json pytorch_model.bin", "", UnsupportedError, "pickles"),
        ("adapter_model.safetensors", "", ModelNotFoundError, "PEFT adapter.*apply_lora_from_file"),
        ("adapter_config.json adapter_model.bin", "", ModelNotFoundError, "apply_lora_from_file"),
        ("consolidated.safetensors", "", ModelNotFoundError, "neither model.safetensors nor"),
        ("model.safetensors", ":Q9_9", UnsupportedError, "'Q9_9'. The types are: F32, F16, BF16, Q8_0"),
        ("model.safetensors", "", ModelNotFoundError, "lacks the file 'config.json'"),
        ("model.safetensors", "/model.safetensors", ModelFileError, "Give its folder"),
        ("m.gguf", "/m.gguf:Q8_0", ArgumentError, "is a file"),
        ("", "/absent.gguf", FileNotFoundError, "absent.gguf' does not exist"),
        ("", "/absent:Q8_0", FileNotFoundError, "neither a file, a folder nor a hub id"),
        ("", "/" + "long" * 100, FileNotFoundError, "neither a file, a folder nor a hub id"),
    ],
)
def test_a_source_that_names_no_one_model(tmp_path, cache, names, suffix, error, message):
    fill(tmp_path, *names.split())
    with pytest.raises(error, match=message):
        resolve(f"{tmp_path}{suffix}", cache_dir=cache)


@pytest.mark.parametrize("target", ["gone.gguf", "link"])
def test_a_link_to_nothing_is_explained(tmp_path, target):
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(ModelNotFoundError, match=f"is a link to '{target}'"):
        resolve(tmp_path / "link")


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"source": None}, ArgumentTypeError),
        ({"source": 3}, ArgumentTypeError),
        ({"source": ""}, ArgumentError),
        ({"source": "a\0b"}, ArgumentError),
        ({"revision": 1}, ArgumentTypeError),
        ({"revision": "../x"}, ArgumentError),
        ({"revision": ""}, ArgumentError),
        ({"token": b"x"}, ArgumentTypeError),
        ({"token": "secret\n"}, ArgumentError),
        ({"cache_dir": 1}, ArgumentTypeError),
    ],
)
def test_bad_arguments(tmp_path, arguments, error):
    with pytest.raises(error) as caught:
        resolve(**{"source": fill(tmp_path, "m.gguf")} | arguments)
    assert "secret" not in str(caught.value)


def test_a_conversion_is_announced_once_and_kept_outside_the_folder(folder, cache, capfd):
    before = files_under(folder)
    path = resolve(folder, cache_dir=cache)
    output, errors = capfd.readouterr()
    assert (output, errors.count("Converting model to Q8_0")) == ("", 1)
    assert "100%" in errors

    assert resolve(f"{folder}:q8_0", cache_dir=cache) == path
    assert capfd.readouterr() == ("", "")
    assert files_under(folder) == before
    assert files_under(cache) == [path]


def test_a_changed_folder_is_converted_again_and_the_old_file_goes(folder, cache):
    resolve(folder, cache_dir=cache)
    other_type = resolve(f"{folder}:F16", cache_dir=cache)
    edit_json(folder / "config.json", max_position_embeddings=99)
    path = resolve(folder, cache_dir=cache)
    assert gguf.GGUFReader(path).fields["llama.context_length"].contents() == 99

    weights, earlier = folder / "model.safetensors", path.read_bytes()
    stat = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    path = resolve(folder, cache_dir=cache)
    assert path.read_bytes() != earlier
    assert files_under(cache) == sorted([path, other_type])


def test_a_type_that_no_gguf_has_is_converted(folder, cache):
    fill(folder, "m-Q4_K_M.gguf")
    assert resolve(f"{folder}:F16", cache_dir=cache).is_relative_to(cache)
    with pytest.raises(ModelNotFoundError, match=r"m-Q4_K_M\.gguf. Its safetensors convert to F32"):
        resolve(f"{folder}:IQ2_S", cache_dir=cache)


def run_resolve(folder, cache, prelude):
    script = f"{prelude}\nimport sys, llama_cpp.sources as s; s.resolve(sys.argv[1], cache_dir=sys.argv[2])"
    return subprocess.run([sys.executable, "-c", script, folder, cache], capture_output=True, text=True)


def test_killed_conversions_leave_no_model_and_do_not_pile_up(folder, cache):
    die_while_writing = "import os, tqdm; tqdm.tqdm.update = lambda *_: os.kill(os.getpid(), 9)"
    for length in (100, 200):
        edit_json(folder / "config.json", max_position_embeddings=length)
        assert run_resolve(folder, cache, die_while_writing).returncode == -9
        assert not list(cache.rglob("*.gguf"))
        assert len(list(cache.rglob("*.partial"))) == 1
    path = resolve(folder, cache_dir=cache)
    assert files_under(cache) == [path]
    with Model(path) as model:
        assert model.n_ctx_train == 200


@pytest.mark.parametrize("room", [1000, 60_000])  # in the header, and in the tensors
def test_a_conversion_that_fills_the_disk(folder, cache, room):
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    last_line = run_resolve(folder, cache, limit).stderr.splitlines()[-1]
    assert "FileAccessError: Cannot write" in last_line
    assert os.strerror(errno.EFBIG) in last_line
    assert not files_under(cache)
    assert resolve(folder, cache_dir=cache).stat().st_size > room


def test_many_threads_convert_once(folder, cache, capfd):
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(lambda _: resolve(folder, cache_dir=cache), range(4)))
    assert list(paths) == files_under(cache)
    assert capfd.readouterr().err.count("Converting") == 1


def test_writers_of_one_file_leave_each_other_alone(tmp_path):
    path = tmp_path / "file"
    with replacing(path) as slow:
        slow.write_text("slow")
        with replacing(path) as quick:
            quick.write_text("quick")
        assert (path.read_text(), slow.read_text()) == ("quick", "slow")
    assert path.read_text() == "slow"
    assert list(tmp_path.iterdir()) == [path]


def test_a_cache_that_cannot_be_made_is_explained(folder, cache):
    cache.touch()
    with pytest.raises(FileAccessError, match="Cannot write"):
        resolve(folder, cache_dir=cache)


def test_convert_source_refuses_what_it_cannot_do(folder, tmp_path):
    output = tmp_path / "out.gguf"
    with pytest.raises(ArgumentError, match="asks for F16, but the type is Q4_0"):
        convert_source(f"{folder}:F16", output, "Q4_0")
    with pytest.raises(UnsupportedError, match="is a file"):
        convert_source(folder / "config.json", output, "F16")
    for place, message in [
        (folder, "not a regular file"),
        (Path("~no-such-user/out.gguf"), "does not exist"),
        (tmp_path / "absent" / "out.gguf", "does not exist"),
        (folder / "model.safetensors", "one of the model's own files"),
    ]:
        with pytest.raises(FileAccessError, match=message):
            convert_source(folder, place, "F16")
    assert not output.exists()

"""Tells one model's weights from another's, whatever the file's name, metadata or number of parts."""

from .gguf_file import GGUFFile, stored_type

# Session files store the result, so none of this may change. Training changes nearly every weight of a
# tensor, and samples tell that as surely as reading gigabytes would.
_N_SAMPLES, _SAMPLE_BYTES = 8, 4096


def fingerprint(file: GGUFFile) -> str:
    import hashlib

    digest = hashlib.sha256()
    for name, info in sorted(file.tensors.items()):
        digest.update(f"{name} {stored_type(info.type)} {list(info.shape)}".encode(errors="backslashreplace"))
        stored = file.tensor_bytes(name)
        last_start = max(0, len(stored) - _SAMPLE_BYTES)
        for start in sorted({last_start * i // (_N_SAMPLES - 1) for i in range(_N_SAMPLES)}):
            digest.update(stored[start : start + _SAMPLE_BYTES].data)
    return digest.hexdigest()

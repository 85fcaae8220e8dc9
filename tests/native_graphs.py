"""Runs the extension's graphs directly, for tests of the kernels and of the cache."""

import gguf
import numpy as np

from block_formats import add_tensor
from llama_cpp import _native
from llama_cpp.architectures import find_architecture
from llama_cpp.building import ModelGraph, Weights
from llama_cpp.gguf_file import GGUFFile
from llama_cpp.hyperparams import Hyperparams
from tiny_models import finish

ISAS = _native.supported_isas()
F32, F16 = 0, 1


def open_graph(path, isa, repack=True):
    file, backend = GGUFFile(path), _native.Backend(isa, repack)
    graph = ModelGraph(backend)
    weights = Weights(
        graph,
        file,
        dict(zip(file.tensors, _native.assign(file.native, [backend] * len(file.tensors)), strict=True)),
    )
    return file, graph, weights, backend


def plan(output, backend, *, n_threads=2, n_ubatch=512, cache=F16):
    output._native.load_weights(n_threads)
    sizes = {"n_ubatch": n_ubatch, "n_threads": n_threads, "n_threads_batch": n_threads}
    return _native.Context(output._native, output._id, [backend], type_k=cache, type_v=cache, **sizes)


def open_llama(path, isa=None, repack=True, **options):
    file, graph, weights, backend = open_graph(path, isa, repack)
    return plan(
        find_architecture("llama").forward(graph, Hyperparams.from_file(file), weights), backend, **options
    )


def decode(context, tokens, positions=None, sequences=None, wanted=True, rewind=False):
    """`sequences` has a list of ids for each token."""
    sequences = sequences or [[0]] * len(tokens)
    return context.decode(
        np.array(tokens, np.int32),
        np.array(range(len(tokens)) if positions is None else positions, np.int32),
        np.array([len(ids) for ids in sequences], np.int32),
        np.array([each for ids in sequences for each in ids], np.int32),
        np.broadcast_to(wanted, len(tokens)).copy(),
        rewind,
    )


def multiply(path, isa, name, matrix, x):
    """`x @ matrix.T`, for a matrix's bytes in the format `name`."""
    writer = gguf.GGUFWriter(path, "none")
    writer.add_tensor("x.weight", x)
    add_tensor(writer, "matrix.weight", matrix, name)
    finish(writer)
    _, graph, weights, backend = open_graph(path, isa)
    product = graph.linear(graph.embed(weights("x", *x.shape)), weights("matrix", len(matrix), x.shape[1]))
    return decode(plan(product, backend), range(len(x)))

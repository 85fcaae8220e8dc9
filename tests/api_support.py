"""What the tests of `Model`, `Context` and the scheduler share."""

import subprocess
import sys
import textwrap

import gguf
import numpy as np

from llama_cpp import Context, _native
from llama_cpp.sampling import Sampling
from tiny_models import finish

DEADLINE = 120  # seconds; only a hang reaches it


def random_tokens(n, seed=0):
    return np.random.default_rng(seed).integers(20, 200, n).tolist()


def plain_loop(model, prompt, n, *, seed=0, repeat_last_n=64, **settings):
    """The tokens that one request must give: a fresh context, a token at a time, and no scheduler."""
    defaults = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.0, "repeat_penalty": 1.0}
    defaults |= {"frequency_penalty": 0.0, "presence_penalty": 0.0}
    sampler = _native.Sampler(**defaults | settings, seed=seed)
    context = Context(model)
    context.eval(prompt, 0)
    drawn = []
    while len(drawn) < n and not (drawn and model.token_is_eog(drawn[-1])):
        recent = (prompt + drawn)[-repeat_last_n:] if repeat_last_n else []
        drawn.append(sampler.sample(context.logits, recent, len(drawn)))
        context.eval(drawn[-1:], len(prompt) + len(drawn) - 1)
    return drawn


def script(monkeypatch, tokens):
    """Make every generation draw `tokens`, over and over, whatever the logits."""

    class Scripted:
        def sample(self, logits, recent, index, allowed=None):
            return tokens[index % len(tokens)]

    monkeypatch.setattr(Sampling, "make_sampler", lambda self: Scripted())


class Spy:
    """Stands in front of a model's shared native context, and records each decode that succeeds."""

    def __init__(self, model, scheduler=None):
        batcher = (scheduler or model._loaded().scheduler)._open()
        self.native = batcher.plan.native
        self.batches = []  # (seq_ids, positions, wanted)
        self.peak = 0
        self.before_decode = lambda tokens: None
        batcher.plan.native = self

    def __getattr__(self, name):
        return getattr(self.native, name)

    def decode(self, tokens, positions, seq_counts, seq_ids, wanted, **options):
        self.before_decode(tokens.tolist())
        logits = self.native.decode(tokens, positions, seq_counts, seq_ids, wanted, **options)
        self.batches.append((seq_ids.tolist(), positions.tolist(), wanted.tolist()))
        self.peak = max(self.peak, self.native.token_count)
        return logits

    def take_count(self):
        """The tokens decoded since the last call."""
        batches, self.batches = self.batches, []
        return sum(len(seq_ids) for seq_ids, _, _ in batches)


def edited_gguf(source, target, keys=(), edit_tensor=lambda name, values: values):
    """A copy of an F32 model, with `keys` set."""
    keys = dict(keys)
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture" and name not in keys:
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in keys.items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, edit_tensor(tensor.name, np.array(tensor.data)))
    finish(writer)
    return target


def run_python(code, *args):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=False)


def count_lines(call):
    n_lines = 0

    def trace(frame, event, arg):
        nonlocal n_lines
        n_lines += event == "line"
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(previous)
    return n_lines

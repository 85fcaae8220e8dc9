"""Random rows of cache and batch calls, right and wrong, against lists of rows."""

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from numpy.testing import assert_allclose, assert_array_equal

from api_support import edited_gguf
from llama_cpp import ArgumentError, Batch, Context, ContextFullError, ContextParams, LlamaError, Model
from tiny_models import exact_logits, write_llama

N_CTX, N_SEQUENCES = 400, 3
PARAMS = ContextParams(
    n_ctx=N_CTX, n_seq_max=N_SEQUENCES, n_ubatch=50, n_threads=1, type_k="f32", type_v="f32"
)

sequences = st.integers(0, N_SEQUENCES - 1)
bounds = st.integers(-1, 6) | st.integers(0, 250)
lengths = st.sampled_from([1, 1, 2, 63, 140])
junk = st.sampled_from([None, 1.5, "1", 2**31, -(2**40), [1], float("nan")])
CALLS = {"seq_rm": 3, "seq_cp": 4, "seq_add": 4, "seq_div": 4, "seq_keep": 1, "seq_pos_max": 1}


class Row:
    """The same object in every sequence that shares it. `past` is what was before it when it was read."""

    def __init__(self, position, token, past):
        self.position, self.token, self.past = position, token, past


class Machine(RuleBasedStateMachine):
    def __init__(self, path, is_plain, session):
        super().__init__()
        self.path, self.is_plain, self.session = path, is_plain, session
        self.model = Model(path)
        self.context, self.rng = Context(self.model, PARAMS), np.random.default_rng(0)
        self.held = [[] for _ in range(N_SEQUENCES)]

    def end(self, seq_id):
        return self.held[seq_id][-1].position + 1 if self.held[seq_id] else 0

    def inside(self, seq_id, p0, p1):
        return [row for row in self.held[seq_id] if p0 <= row.position and (p1 < 0 or row.position < p1)]

    def become(self, held, call):
        """Whether the call could be made."""
        if len({row for rows in held for row in rows}) > N_CTX or max(map(len, held)) > N_CTX:
            with pytest.raises(LlamaError):
                call()
            return False
        call()
        self.held = held
        return True

    def decode(self, batch, held, seq_ids):
        def is_unedited(rows):
            return all(row.past == rows[:i] for i, row in enumerate(rows))

        try:
            if not self.become(held, lambda: self.context.decode(batch)):
                return
        except ArgumentError as error:  # only edited rows may be beyond computing again
            assert "cannot go on" in str(error)
            assert not self.is_plain
            assert not all(is_unedited(held[each]) for each in seq_ids)
            return
        for seq_id, logits in zip(seq_ids, np.atleast_2d(self.context.logits), strict=True):
            positions, tokens = zip(*((row.position, row.token) for row in held[seq_id]), strict=True)
            if self.is_plain:  # a row of one layer depends on its token and position alone
                assert_allclose(logits, exact_logits(self.path, tokens, positions)[-1], atol=2e-4)
            elif is_unedited(held[seq_id]):
                fresh, whole = Context(self.model, PARAMS), Batch(len(tokens))
                for i, (token, position) in enumerate(zip(tokens, positions, strict=True)):
                    whole.add(token, position, [0], i == len(tokens) - 1)
                fresh.decode(whole)
                assert_array_equal(logits, fresh.logits[0])

    def extended(self, rows, first, n):
        for position in range(first, first + n):
            rows = [*rows, Row(position, int(self.rng.integers(3, 200)), rows)]
        return rows

    @rule(counts=st.dictionaries(sequences, lengths, min_size=1))
    def read(self, counts):
        held, batch = list(self.held), Batch(sum(counts.values()))
        for seq_id, n in counts.items():
            held[seq_id] = self.extended(held[seq_id], self.end(seq_id), n)
            for row in held[seq_id][-n:]:
                batch.add(row.token, row.position, [seq_id], row is held[seq_id][-1])
        self.decode(batch, held, list(counts))

    @rule(seq_id=sequences, first=st.integers(0, 250), n=lengths)
    def rewind(self, seq_id, first, n):
        held, first = list(self.held), min(first, self.end(seq_id))
        held[seq_id] = self.extended([row for row in held[seq_id] if row.position < first], first, n)
        tokens = [row.token for row in held[seq_id][-n:]]
        self.decode(Batch.get_one(tokens, pos_zero=first, seq_id=seq_id), held, [seq_id])

    @rule(seq_id=sequences | st.just(-1), p0=bounds, p1=bounds)
    def remove(self, seq_id, p0, p1):
        self.context.kv_cache_seq_rm(seq_id, p0, p1)
        for each in range(N_SEQUENCES) if seq_id < 0 else [seq_id]:
            gone = set(self.inside(each, p0, p1))
            self.held[each] = [row for row in self.held[each] if row not in gone]

    @rule(source=sequences, into=sequences, p0=bounds, p1=bounds)
    def copy(self, source, into, p0, p1):
        held = list(self.held)
        added = [row for row in self.inside(source, p0, p1) if row not in held[into]]
        held[into] = sorted(held[into] + added, key=lambda row: row.position)
        self.become(held, lambda: self.context.kv_cache_seq_cp(source, into, p0, p1))

    @rule(
        seq_id=sequences, p0=bounds, p1=bounds, delta=st.integers(-70, 70), divisor=st.sampled_from([1, 1, 3])
    )
    def move(self, seq_id, p0, p1, delta, divisor):
        held, moved = list(self.held), {}
        for row in self.inside(seq_id, p0, p1):
            if (
                position := row.position + delta if divisor == 1 else row.position // divisor
            ) != row.position:
                moved[row] = Row(position, row.token, None)
        rows = sorted((moved.get(row, row) for row in held[seq_id]), key=lambda row: row.position)
        held[seq_id] = [row for row in rows if row.position >= 0]
        call = self.context.kv_cache_seq_add if divisor == 1 else self.context.kv_cache_seq_div
        self.become(held, lambda: call(seq_id, p0, p1, delta if divisor == 1 else divisor))

    @rule(seq_id=sequences)
    def keep(self, seq_id):
        self.context.kv_cache_seq_keep(seq_id)
        self.held = [rows if each == seq_id else [] for each, rows in enumerate(self.held)]

    @rule()
    def go_through_a_session(self):
        self.context.save_session_file(self.session, [])
        self.context = Context(self.model, PARAMS)
        self.context.load_session_file(self.session)

    @rule(name=st.sampled_from(list(CALLS)), place=st.integers(0, 3), value=junk | st.just(N_SEQUENCES))
    def call_wrongly(self, name, place, value):
        arguments = [0, 1, 1, 2][: CALLS[name]]
        arguments[0 if value == N_SEQUENCES else place % len(arguments)] = value
        with pytest.raises(LlamaError):
            getattr(self.context, f"kv_cache_{name}")(*arguments)

    @rule(seq_id=sequences, n=lengths, field=st.integers(0, 2), value=junk | st.sampled_from([-1, "own"]))
    def decode_wrongly(self, seq_id, n, field, value):
        """The last token has a bad id, position or sequence, so all before it must be undone."""
        batch, end = Batch(n + 1), self.end(seq_id) + n
        for position in range(end - n, end):
            batch.add(5, position, [seq_id], False)
        last = [5, end, seq_id]
        last[field] = [10**6, end - 1, N_SEQUENCES][field] if value == "own" else value
        with pytest.raises(LlamaError):
            batch.add(last[0], last[1], [last[2]], True)
            self.context.decode(batch)

    @rule()
    def overfill(self):
        with pytest.raises(ContextFullError):
            self.context.eval([5] * (N_CTX + 1), 0)

    @invariant()
    def holds_the_same_rows(self):
        native = self.context._open_plan().native
        assert self.context.kv_cache_token_count == len({row for rows in self.held for row in rows})
        for seq_id, rows in enumerate(self.held):
            assert native.seq_rows(seq_id)[0].tolist() == [row.position for row in rows]
            assert self.context.kv_cache_seq_pos_max(seq_id) == self.end(seq_id) - 1

    def teardown(self):
        self.context.kv_cache_clear()
        native = self.context._open_plan().native
        assert (native.page_count, native.state_count) == (0, 0)


def model_of(kind, folder):
    if kind == "recurrent":
        from hf_models import converted, make_llama
        from test_architectures import IN_BOTH

        return converted(make_llama(folder / "model", **IN_BOTH["qwen35"] | {"linear_num_value_heads": 2}))
    plain = write_llama(folder / "plain.gguf", n_embd=32, n_ff=32, n_layer=1 + (kind == "window"))
    return (
        edited_gguf(plain, folder / "m.gguf", {"llama.attention.sliding_window": 5})
        if kind == "window"
        else plain
    )


@pytest.mark.parametrize("kind", ["plain", "window", "recurrent"])
def test_the_cache_agrees_with_lists(tmp_path, kind):
    path = model_of(kind, tmp_path)
    options = settings(
        max_examples=25,
        stateful_step_count=30,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(path, kind == "plain", tmp_path / "session"), settings=options)

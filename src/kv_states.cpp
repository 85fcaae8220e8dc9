// The states that recurrent layers keep of each sequence.
#include <algorithm>

#include "kv_cache.h"

namespace llama_cpp {
namespace {

// The first, which others are likeliest to share, and the last two.
constexpr ptrdiff_t kMostCheckpoints = 3;

template <class States>
auto first_past(States &states, size_t n_rows) {
    return std::partition_point(states.begin(), states.end(),
                                [&](const KvCache::State &state) { return state.n_rows <= n_rows; });
}

}  // namespace

size_t KvCache::resumable(int32_t id, size_t n_rows) const {
    if (!has_states()) return n_rows;
    const std::vector<State> &states = sequence(id).states;
    const auto next = first_past(states, n_rows);
    return next == states.begin() ? 0 : next[-1].n_rows;
}

int32_t KvCache::state_at(int32_t id, size_t n_rows) const {
    if (n_rows == 0) return GGML_NONE;
    for (const State &state : sequence(id).states)
        if (state.n_rows == n_rows) return state.id;
    throw std::invalid_argument("Sequence " + std::to_string(id) + " has no recurrent state after " +
                                std::to_string(n_rows) + " tokens.");
}

int32_t KvCache::add_state(int32_t id, size_t n_rows, bool is_checkpoint) {
    Sequence &own = open(id);
    check_bytes(state_bytes());
    own.states.reserve(own.states.size() + 1);
    states_.reserve(1);
    int32_t state;
    check(ggml_cache_take_state(store_, &state));
    states_.hold(state);
    drop_states(own, n_rows - 1, n_rows);
    own.states.insert(first_past(own.states, n_rows), {n_rows, state, is_checkpoint});
    return state;
}

void KvCache::drop_state(int32_t id, size_t n_rows) noexcept {
    drop_states(sequences_.at(id), n_rows - 1, n_rows);
}

void KvCache::drop_states(Sequence &sequence, size_t after, size_t last) noexcept {
    const auto begin = first_past(sequence.states, after), end = first_past(sequence.states, last);
    for (auto state = begin; state != end; ++state)
        if (states_.release(state->id)) ggml_cache_drop_state(store_, state->id);
    sequence.states.erase(begin, end);
}

void KvCache::pass_states(int32_t id, size_t n_rows) noexcept {
    Sequence &own = sequences_.at(id);
    ptrdiff_t n_later = 0;
    for (size_t i = own.states.size(); i-- > 0;) {
        const State state = own.states[i];
        n_later += state.is_checkpoint;
        if (state.n_rows <= n_rows && (!state.is_checkpoint || (n_later >= kMostCheckpoints && i > 0)))
            drop_states(own, state.n_rows - 1, state.n_rows);
    }
}

void KvCache::share_state(const State &state, size_t n_rows, Sequence &to) {
    to.states.push_back({n_rows, state.id, state.is_checkpoint});
    states_.hold(state.id);
}

void KvCache::copy_state(int32_t source, size_t source_rows, int32_t id, size_t n_rows, bool is_checkpoint) {
    const int32_t state = state_at(source, source_rows);
    const Sequence &own = sequence(id);
    if (state == GGML_NONE || n_rows > own.rows.size() || n_rows <= resumable(id, SIZE_MAX))
        throw std::invalid_argument(
            "A shared state follows one of its sequence's rows, and its other states.");
    share_state({source_rows, state, is_checkpoint}, n_rows, open(id));
}

void KvCache::read_state(int32_t id, size_t n_rows, uint8_t *bytes) const {
    check(ggml_cache_read_state(store_, state_at(id, n_rows), bytes));
}

void KvCache::write_state(int32_t id, size_t n_rows, bool is_checkpoint, const uint8_t *bytes) {
    if (n_rows == 0 || n_rows > sequence(id).rows.size())
        throw std::invalid_argument("A state follows one of its sequence's rows.");
    const ggml_status status = ggml_cache_write_state(store_, add_state(id, n_rows, is_checkpoint), bytes);
    if (status != GGML_OK) drop_state(id, n_rows);
    check(status);
}

}  // namespace llama_cpp

// Which pages the layers with a window may give back, and what it takes to get them again.
#include <algorithm>
#include <string>

#include "kv_cache.h"

namespace llama_cpp {
namespace {

// Rows that are kept before a window, so that a short rewind needs no replay.
constexpr size_t kSlack = kPageRows;

size_t back_from(size_t row, size_t n) { return row - std::min(row, n); }

}  // namespace

size_t KvCache::window_of(size_t group) const {
    return bit_of(group) ? static_cast<size_t>(ggml_cache_group(store_, static_cast<int32_t>(group))->window)
                         : 0;
}

Groups KvCache::windowed_groups() const {
    Groups groups = 0;
    for (size_t group = 0; group < pages_.size(); group++) groups |= window_of(group) ? bit_of(group) : 0;
    return groups;
}

Groups KvCache::lost_by_all(const Sequence &sequence, size_t first_row, size_t n_rows) {
    Groups lost = ~Groups{0};
    for (size_t row = first_row; row < first_row + n_rows; row++) lost &= sequence.rows[row].lost;
    return lost;
}

void KvCache::forget_tokens(Sequence &sequence, size_t first_row) {
    for (size_t row = first_row; row < sequence.rows.size(); row++) sequence.rows[row].token = kNoToken;
}

void KvCache::set_tokens(int32_t id, const std::vector<int32_t> &tokens) {
    std::vector<Row> &rows = open(id).rows;
    for (size_t row = 0; row < rows.size(); row++)
        rows[row].token = row < tokens.size() ? tokens[row] : kNoToken;
}

void KvCache::set_checkpoint(int32_t id) noexcept {
    Sequence &own = sequences_.at(id);
    own.checkpoint = own.rows.size();
}

void KvCache::free_unseen(int32_t id, std::initializer_list<size_t> also) noexcept {
    Sequence &own = sequences_.at(id);
    for (size_t group = 0; group < pages_.size(); group++) {
        const size_t window = window_of(group);
        for (size_t first = 0; window && first + kPageRows <= own.rows.size(); first += kPageRows) {
            const auto sees_it = [&](size_t end) {
                return first < end && back_from(end, window + kSlack) < first + kPageRows;
            };
            int32_t &page = own.pages[group][first / kPageRows];
            if (page == kNoPage || sees_it(own.rows.size()) || sees_it(own.checkpoint) ||
                std::any_of(also.begin(), also.end(), sees_it))
                continue;
            for (size_t row = first; row < first + kPageRows; row++) own.rows[row].lost |= bit_of(group);
            release_page(group, page);
            page = kNoPage;
        }
    }
}

std::pair<size_t, size_t> KvCache::rows_to_replay(int32_t id, size_t n_rows) const {
    const std::vector<Row> &rows = sequence(id).rows;
    // The stretch that holds the lost rows which a token at `row` would see. It is empty if there are none.
    const auto missed_from = [&](size_t row) {
        std::pair<size_t, size_t> missed{row, 0};
        for (size_t group = 0; group < pages_.size(); group++) {
            const size_t window = window_of(group);
            for (size_t seen = window ? back_from(row, window - 1) : row; seen < row; seen++)
                if (rows[seen].lost & bit_of(group))
                    missed = {std::min(missed.first, seen), std::max(missed.second, seen + 1)};
        }
        return missed;
    };
    auto [begin, end] = missed_from(n_rows);
    if (resumable(id, n_rows) < n_rows) end = n_rows;
    if (end == 0) return {0, 0};
    for (size_t earlier; (earlier = resumable(id, missed_from(begin).first)) < begin;) begin = earlier;
    for (size_t row = begin; row < end; row++) {
        if (rows[row].token != kNoToken) continue;
        const char *lack =
            has_states() ? "recurrent layers have no state" : "window layers have freed what they would see";
        throw std::invalid_argument(
            "Sequence " + std::to_string(id) + " cannot go on from " + std::to_string(n_rows) +
            " tokens. The model's " + lack +
            " there, and it cannot be computed again after a shift, a removal, a partial copy, "
            "embeddings, non-causal attention or another adapter. Clear the sequence, and decode it anew.");
    }
    return {begin, end};
}

// A page that is there stays, even if it is shared: a replay writes what it holds already.
void KvCache::make_room_again(int32_t id, size_t begin, size_t end) {
    Sequence &own = open(id);
    for (size_t group = 0; group < pages_.size(); group++)
        for (size_t page = begin / kPageRows; page * kPageRows < end; page++)
            if (own.pages[group][page] == kNoPage) own.pages[group][page] = take_page(group);
}

void KvCache::mark_found(int32_t id, size_t begin, size_t end) {
    std::vector<Row> &rows = open(id).rows;
    for (size_t row = begin; row < end; row++) rows[row].lost = 0;
}

}  // namespace llama_cpp

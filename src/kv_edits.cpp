// The edits that can put a sequence's rows in a new order: merging another's into it, and moving positions.
#include <algorithm>
#include <string>
#include <unordered_set>

#include "kv_cache.h"

namespace llama_cpp {
namespace {

constexpr auto by_position = [](const auto &a, const auto &b) { return a.position < b.position; };

}  // namespace

void KvCache::copy(int32_t source, int32_t target, int32_t p0, int32_t p1) {
    Sequence &to = open(target);
    const Sequence &from = sequence(source);
    std::vector<Pick> picks;
    std::unordered_set<int32_t> held;
    for (const Row &row : to.rows) {
        picks.push_back({&to, picks.size(), row.position});
        held.insert(row.cell);
    }
    for (auto [row, end] = rows_in(source, p0, p1); row < end; row++)
        if (!held.count(from.rows[row].cell)) picks.push_back({&from, row, from.rows[row].position});
    if (picks.size() == to.rows.size()) return;
    check_length(target, picks.size());
    std::stable_sort(picks.begin(), picks.end(), by_position);

    Draft merged(*this);
    gather(picks, merged);
    const auto n_alike = [&](const Sequence &other) {
        const auto ends =
            std::mismatch(merged.rows.begin(), merged.rows.end(), other.rows.begin(), other.rows.end(),
                          [](const Row &a, const Row &b) { return a.cell == b.cell; });
        return static_cast<size_t>(ends.first - merged.rows.begin());
    };
    forget_tokens(merged, std::max(n_alike(to), n_alike(from)));
    std::swap<Sequence>(to, merged);
}

void KvCache::move(int32_t id, int32_t p0, int32_t p1, int32_t divisor, int32_t delta) {
    Sequence &own = open(id);
    const auto [begin, end] = rows_in(id, p0, p1);
    std::vector<Pick> picks;
    size_t n_freed = 0, n_split = 0;  // a row that moves is no longer the one that other sequences hold
    bool moves_any = false;
    for (size_t row = 0; row < own.rows.size(); row++) {
        const int32_t before = own.rows[row].position, cell = own.rows[row].cell;
        const int64_t after = row >= begin && row < end ? int64_t{before} / divisor + delta : before;
        if (after > INT32_MAX)
            throw std::invalid_argument("The position " + std::to_string(before) + " would move past " +
                                        std::to_string(INT32_MAX) + ".");
        if (after < 0) {
            n_freed += !cells_.is_shared(cell);
            continue;
        }
        moves_any |= after != before;
        n_split += after != before && cells_.is_shared(cell);
        picks.push_back({&own, row, static_cast<int32_t>(after)});
    }
    if (moves_any) check(ggml_cache_check_shift(store_));
    check_token_count(token_count() - n_freed, n_split);

    if (picks.size() == own.rows.size() && std::is_sorted(picks.begin(), picks.end(), by_position))
        return reposition(own, picks);
    std::stable_sort(picks.begin(), picks.end(), by_position);
    Draft sorted(*this);
    gather(picks, sorted);
    // As after a removal, the last row keeps its state.
    if (!picks.empty() && !own.states.empty() && own.states.back().n_rows == picks.back().row + 1) {
        drop_states(sorted, picks.size() - 1);
        share_state(own.states.back(), picks.size(), sorted);
    }
    reposition(sorted, picks);
    std::swap<Sequence>(own, sorted);
}

// In runs, so that whole pages are shared where they line up.
void KvCache::gather(const std::vector<Pick> &picks, Sequence &to) {
    for (size_t first = 0, n; first < picks.size(); first += n) {
        const Pick &start = picks[first];
        for (n = 1; first + n < picks.size(); n++)
            if (picks[first + n].sequence != start.sequence || picks[first + n].row != start.row + n) break;
        append_rows(*start.sequence, start.row, n, to);
    }
}

// Gives each row its pick's position.
void KvCache::reposition(Sequence &sequence, const std::vector<Pick> &picks) {
    std::vector<Row> &rows = sequence.rows;
    const auto delta_of = [&](size_t row) { return picks[row].position - rows[row].position; };
    // All pages first: taking one may fail, and no key must have turned by then.
    for (size_t row = 0; row < rows.size(); row++)
        if (delta_of(row)) own_page(sequence, row, rows[row].lost);
    cells_.reserve(rows.size());
    size_t n_unmoved = 0;
    while (n_unmoved < rows.size() && picks[n_unmoved].row == n_unmoved && !delta_of(n_unmoved)) n_unmoved++;
    forget_tokens(sequence, n_unmoved);

    for (size_t first = 0, end; first < rows.size(); first = end) {
        const int32_t delta = delta_of(first);
        for (end = first + 1; end < rows.size() && end % kPageRows && delta_of(end) == delta;) end++;
        if (delta == 0) continue;
        for (size_t group = 0; group < pages_.size(); group++) {
            const ggml_cache_row start = locate(sequence.pages[group], first);
            if (start.page == kNoPage) continue;
            check(ggml_cache_shift_rows(store_, static_cast<int32_t>(group), start,
                                        static_cast<int32_t>(end - first), delta));
        }
        for (size_t row = first; row < end; row++) {
            cells_.release(rows[row].cell);
            rows[row].position = picks[row].position;
            rows[row].cell = cells_.lowest_free();
            cells_.hold(rows[row].cell);
        }
    }
}

}  // namespace llama_cpp

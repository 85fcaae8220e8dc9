#include "kv_cache.h"

#include <algorithm>
#include <string>

namespace llama_cpp {
namespace {

size_t pages_for(size_t n_rows) { return (n_rows + kPageRows - 1) / kPageRows; }

// How many of n rows lie in one page, both from `from` and from `to`.
size_t run_length(size_t from, size_t to, size_t n) {
    return std::min({n, kPageRows - from % kPageRows, kPageRows - to % kPageRows});
}

size_t stored_bytes(const ggml_cache_shape &shape, ggml_type type, int32_t head_size) {
    const ggml_type_info &info = *ggml_type_lookup(type);
    return static_cast<size_t>(int64_t{head_size} / info.block_weights * info.block_bytes * shape.n_heads *
                               shape.n_layers);
}

// So that the next push_back cannot fail after a reference was taken for it.
template <class Item>
void make_room(std::vector<Item> &items) {
    if (items.size() == items.capacity()) items.reserve(2 * items.size() + 1);
}

}  // namespace

void Counts::hold(int32_t id) {
    const auto index = static_cast<size_t>(id);
    if (index >= counts_.size()) counts_.resize(index + 1);
    if (counts_[index]++ == 0) n_held_++;
}

bool Counts::release(int32_t id) noexcept {
    const auto index = static_cast<size_t>(id);
    if (--counts_[index] > 0) return false;
    n_held_--;
    search_from_ = std::min(search_from_, index);
    return true;
}

int32_t Counts::lowest_free() {
    if (n_held_ == counts_.size()) search_from_ = n_held_;
    while (search_from_ < counts_.size() && counts_[search_from_] > 0) search_from_++;
    return static_cast<int32_t>(search_from_);
}

void KvCache::Transaction::include(int32_t id, size_t n_kept) {
    Sequence &sequence = cache_.open(id);
    Saved saved{id, n_kept, {}};
    if (n_kept < sequence.rows.size()) {
        saved.tail.rows.assign(sequence.rows.begin() + static_cast<ptrdiff_t>(n_kept), sequence.rows.end());
        for (const std::vector<int32_t> &pages : sequence.pages)
            saved.tail.pages.emplace_back(pages.begin() + static_cast<ptrdiff_t>(n_kept / kPageRows),
                                          pages.end());
    }
    saved.tail.states = sequence.states;
    const Sequence &tail = saved_.emplace_back(std::move(saved)).tail;
    for (const Row &row : tail.rows) cache_.cells_.hold(row.cell);
    for (const State &state : tail.states) cache_.states_.hold(state.id);
    for (size_t group = 0; group < tail.pages.size(); group++)
        for (const int32_t page : tail.pages[group]) cache_.hold_page(group, page);
    cache_.truncate(sequence, n_kept);
}

size_t KvCache::Transaction::token_count() const {
    size_t count = cache_.token_count();
    for (const Saved &saved : saved_)
        for (const Row &row : saved.tail.rows) count -= !cache_.cells_.is_shared(row.cell);
    return count;
}

// Nothing here allocates: a vector keeps its capacity when it shrinks.
KvCache::Transaction::~Transaction() {
    for (Saved &saved : saved_) {
        Sequence &sequence = cache_.sequences_.at(saved.id), &tail = saved.tail;
        if (is_committed_) {
            cache_.release(tail, 0, 0);
            continue;
        }
        if (tail.rows.empty()) {
            cache_.truncate(sequence, saved.n_kept);
        } else {
            cache_.release(sequence, saved.n_kept, saved.n_kept / kPageRows);
            sequence.rows.insert(sequence.rows.end(), tail.rows.begin(), tail.rows.end());
            for (size_t group = 0; group < tail.pages.size(); group++)
                sequence.pages[group].insert(sequence.pages[group].end(), tail.pages[group].begin(),
                                             tail.pages[group].end());
        }
        cache_.drop_states(sequence, 0);
        sequence.states.swap(tail.states);
    }
}

KvCache::KvCache(ggml_cache *store)
    : store_(store), pages_(static_cast<size_t>(ggml_cache_n_groups(store))) {}

size_t KvCache::page_count() const {
    size_t count = 0;
    for (const Counts &group : pages_) count += group.n_held();
    return count;
}

size_t KvCache::key_bytes(size_t group) const {
    const ggml_cache_shape &shape = *ggml_cache_group(store_, static_cast<int32_t>(group));
    return stored_bytes(shape, shape.type_k, shape.key_size);
}

size_t KvCache::row_bytes(size_t group) const {
    const ggml_cache_shape &shape = *ggml_cache_group(store_, static_cast<int32_t>(group));
    return key_bytes(group) + stored_bytes(shape, shape.type_v, shape.value_size);
}

size_t KvCache::bytes_per_token() const {
    size_t total = 0;
    for (size_t group = 0; group < pages_.size(); group++) total += row_bytes(group);
    return total;
}

void KvCache::check_token_count(size_t n_held, size_t n_new) const {
    if (n_held + n_new <= limits_.n_ctx) return;
    throw ContextFull("The cache would hold " + std::to_string(n_held + n_new) + " tokens (" +
                      std::to_string(n_new) + " of them new), but n_ctx is " + std::to_string(limits_.n_ctx) +
                      ". Drop some, or raise n_ctx.");
}

void KvCache::check_length(int32_t id, size_t n_rows) const {
    if (n_rows <= limits_.n_per_sequence) return;
    throw ContextFull("Sequence " + std::to_string(id) + " would hold " + std::to_string(n_rows) +
                      " tokens, but one holds at most " + std::to_string(limits_.n_per_sequence) +
                      " (the trained length, unless n_ctx is set). Drop some, or set n_ctx.");
}

std::vector<int32_t> KvCache::ids() const {
    std::vector<int32_t> found;
    for (const auto &[id, sequence] : sequences_)
        if (!sequence.rows.empty()) found.push_back(id);
    return found;
}

const KvCache::Sequence &KvCache::sequence(int32_t id) const {
    static const Sequence empty;
    const auto found = sequences_.find(id);
    return found == sequences_.end() ? empty : found->second;
}

size_t KvCache::n_rows_before(int32_t id, int32_t position) const {
    const std::vector<Row> &rows = sequence(id).rows;
    const auto is_before = [&](const Row &row) { return row.position < position; };
    return static_cast<size_t>(std::partition_point(rows.begin(), rows.end(), is_before) - rows.begin());
}

std::pair<size_t, size_t> KvCache::rows_in(int32_t id, int32_t p0, int32_t p1) const {
    const size_t begin = n_rows_before(id, p0);
    return {begin, std::max(begin, p1 < 0 ? sequence(id).rows.size() : n_rows_before(id, p1))};
}

void KvCache::append(int32_t id, int32_t position, int32_t token, Groups lost) {
    Sequence &sequence = open(id);
    own_page(sequence, sequence.rows.size(), lost);
    make_room(sequence.rows);
    const int32_t cell = cells_.lowest_free();
    cells_.hold(cell);
    sequence.rows.push_back({position, cell, token, lost});
}

bool KvCache::has_same_past(const Sequence &from, size_t first_row, const Sequence &to) {
    const size_t n_held = to.rows.size();
    return first_row == n_held && (n_held == 0 || from.rows[n_held - 1].cell == to.rows[n_held - 1].cell);
}

void KvCache::append_shared(int32_t source, size_t first_row, size_t n_rows, int32_t target) {
    Sequence &to = open(target);
    const Sequence &from = sequence(source);
    const size_t n_held = to.rows.size();
    const bool goes_on = has_same_past(from, first_row, to);
    append_rows(from, first_row, n_rows, to);
    if (!goes_on) forget_tokens(to, n_held);
}

void KvCache::append_rows(const Sequence &from, size_t first_row, size_t n_rows, Sequence &to) {
    const bool goes_on = has_same_past(from, first_row, to);
    for (size_t row = first_row; row < first_row + n_rows;) {
        const size_t at = to.rows.size(), count = run_length(row, at, first_row + n_rows - row);
        if (row % kPageRows == 0 && at % kPageRows == 0) {
            for (size_t group = 0; group < pages_.size(); group++) {
                to.pages[group].push_back(from.pages[group][row / kPageRows]);
                hold_page(group, to.pages[group].back());
            }
        } else {
            own_page(to, at, lost_by_all(from, row, count));
            copy_rows(from, row, to, at, count);
        }
        for (const size_t end = row + count; row < end; row++) {
            to.rows.push_back(from.rows[row]);
            cells_.hold(to.rows.back().cell);
        }
    }
    to.checkpoint = std::max(to.checkpoint, std::min(from.checkpoint, to.rows.size()));
    for (const State &state : from.states)
        if (goes_on && state.n_rows > first_row && state.n_rows <= to.rows.size())
            share_state(state, state.n_rows, to);
}

void KvCache::remove(int32_t id, int32_t p0, int32_t p1) {
    auto each = id < 0 ? sequences_.begin() : sequences_.lower_bound(id);
    while (each != sequences_.end() && (id < 0 || each->first == id)) {
        Sequence &sequence = each->second;
        const auto [begin, end] = rows_in(each->first, p0, p1);
        remove_rows(sequence, begin, end);
        each = sequence.rows.empty() ? sequences_.erase(each) : std::next(each);
    }
}

// The engine wants both parts aligned, and the caller's bytes may lie anywhere.
void KvCache::read_row(int32_t id, size_t row, uint8_t *bytes) const {
    for (size_t group = 0; group < pages_.size(); group++) {
        std::vector<uint8_t> keys(key_bytes(group)), values(row_bytes(group) - keys.size());
        if (!(sequence(id).rows[row].lost & bit_of(group)))
            check(ggml_cache_read_row(store_, static_cast<int32_t>(group),
                                      locate(sequence(id).pages[group], row), keys.data(), values.data()));
        bytes = std::copy(values.begin(), values.end(), std::copy(keys.begin(), keys.end(), bytes));
    }
}

void KvCache::write_last_row(int32_t id, const uint8_t *bytes) {
    const Sequence &own = sequence(id);
    for (size_t group = 0; group < pages_.size(); bytes += row_bytes(group++)) {
        if (own.rows.back().lost & bit_of(group)) continue;
        const std::vector<uint8_t> keys(bytes, bytes + key_bytes(group)),
            values(bytes + keys.size(), bytes + row_bytes(group));
        check(ggml_cache_write_row(store_, static_cast<int32_t>(group),
                                   locate(own.pages[group], own.rows.size() - 1), keys.data(),
                                   values.data()));
    }
}

KvCache::Sequence &KvCache::open(int32_t id) {
    Sequence &sequence = sequences_[id];
    sequence.pages.resize(pages_.size());
    return sequence;
}

void KvCache::check_bytes(size_t n_more) const {
    size_t n_bytes = n_more + state_count() * state_bytes();
    for (size_t each = 0; each < pages_.size(); each++)
        n_bytes += pages_[each].n_held() * kPageRows * row_bytes(each);
    if (n_bytes > limits_.n_bytes) {
        const std::string message = "The cache would take " + std::to_string(n_bytes) +
                                    " bytes, and may take " + std::to_string(limits_.n_bytes) +
                                    ". Each sequence takes whole pages of " + std::to_string(kPageRows) +
                                    " positions" + (has_states() ? " and a few states" : "") +
                                    ", so use fewer sequences.";
        throw EngineFailure(GGML_ERROR_MEMORY, message.c_str());
    }
}

int32_t KvCache::take_page(size_t group) {
    check_bytes(kPageRows * row_bytes(group));
    int32_t page;
    check(ggml_cache_take_page(store_, static_cast<int32_t>(group), &page));
    pages_[group].hold(page);
    return page;
}

void KvCache::hold_page(size_t group, int32_t page) {
    if (page != kNoPage) pages_[group].hold(page);
}

void KvCache::release_page(size_t group, int32_t page) noexcept {
    if (page != kNoPage && pages_[group].release(page))
        ggml_cache_drop_page(store_, static_cast<int32_t>(group), page);
}

void KvCache::release(Sequence &sequence, size_t n_rows_kept, size_t n_pages_kept) noexcept {
    drop_states(sequence, n_rows_kept);
    for (; sequence.rows.size() > n_rows_kept; sequence.rows.pop_back())
        cells_.release(sequence.rows.back().cell);
    for (size_t group = 0; group < sequence.pages.size(); group++)
        for (auto &pages = sequence.pages[group]; pages.size() > n_pages_kept; pages.pop_back())
            release_page(group, pages.back());
}

void KvCache::truncate(Sequence &sequence, size_t n_rows) noexcept {
    release(sequence, n_rows, pages_for(n_rows));
}

void KvCache::own_page(Sequence &sequence, size_t row, Groups spared) {
    const size_t index = row / kPageRows;
    for (size_t group = 0; group < pages_.size(); group++) {
        std::vector<int32_t> &pages = sequence.pages[group];
        if (index == pages.size()) pages.push_back(kNoPage);
        if (pages[index] == kNoPage) {
            if (!(spared & bit_of(group))) pages[index] = take_page(group);
        } else if (pages_[group].is_shared(pages[index])) {
            const auto n_rows =
                static_cast<int32_t>(std::min(kPageRows, sequence.rows.size() - index * kPageRows));
            int32_t other = take_page(group);
            const ggml_status status = ggml_cache_copy_rows(store_, static_cast<int32_t>(group),
                                                            {pages[index], 0}, {other, 0}, n_rows);
            if (status == GGML_OK) std::swap(pages[index], other);
            release_page(group, other);
            check(status);
        }
    }
}

void KvCache::copy_rows(const Sequence &source, size_t from, const Sequence &target, size_t to,
                        size_t n_rows) {
    for (size_t count; n_rows > 0; from += count, to += count, n_rows -= count) {
        count = run_length(from, to, n_rows);
        for (size_t group = 0; group < pages_.size(); group++) {
            const ggml_cache_row read = locate(source.pages[group], from),
                                 written = locate(target.pages[group], to);
            if (read.page == kNoPage || written.page == kNoPage) continue;
            check(ggml_cache_copy_rows(store_, static_cast<int32_t>(group), read, written,
                                       static_cast<int32_t>(count)));
        }
    }
}

void KvCache::remove_rows(Sequence &sequence, size_t begin, size_t end) {
    if (begin >= end) return;
    std::vector<Row> &rows = sequence.rows;
    const size_t n_moved = rows.size() - end;
    // All pages first: taking one may fail, and no row must have moved by then.
    for (size_t row = begin, n; row < begin + n_moved; row += n) {
        n = run_length(row, row, begin + n_moved - row);
        own_page(sequence, row, lost_by_all(sequence, row + end - begin, n));
    }
    copy_rows(sequence, end, sequence, begin, n_moved);
    std::rotate(rows.begin() + static_cast<ptrdiff_t>(begin), rows.begin() + static_cast<ptrdiff_t>(end),
                rows.end());
    // A state cannot forget, so the later ones keep what they took from the removed rows.
    drop_states(sequence, begin, end);
    for (State &state : sequence.states) state.n_rows -= state.n_rows > end ? end - begin : 0;
    truncate(sequence, begin + n_moved);
    forget_tokens(sequence, begin);
}

}  // namespace llama_cpp

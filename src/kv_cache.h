// Which pages hold which rows of each sequence. The engine holds the pages themselves.
//
// A sequence's rows are dense and in position order. Pages are shared between sequences and copied on write.
// Layers with a window give back the pages that they no longer see. That renumbers nothing: the rows are
// marked as lost, and are computed again from their tokens if a rewind needs them.
// Recurrent layers have a state at the sequence's end and at a few earlier rows, and a rewind replays from
// the nearest. A state is never written again, so sequences share it freely.
#pragma once

#include <map>
#include <vector>

#include "engine.h"

namespace llama_cpp {

struct ContextFull : std::runtime_error {
    using std::runtime_error::runtime_error;
};

constexpr size_t kPageRows = GGML_PAGE_ROWS;
constexpr int32_t kNoPage = -1, kNoToken = -1;

using Groups = uint32_t;  // a bit for each of the first groups of layers; later ones keep all their pages
inline Groups bit_of(size_t group) { return group < 32 ? Groups{1} << group : 0; }

inline ggml_cache_row locate(const std::vector<int32_t> &pages, size_t row) {
    return {pages[row / kPageRows], static_cast<int32_t>(row % kPageRows)};
}

// Numbers with reference counts.
class Counts {
public:
    void hold(int32_t id);
    bool release(int32_t id) noexcept;  // true if that was the last reference
    bool is_shared(int32_t id) const { return counts_[static_cast<size_t>(id)] > 1; }
    size_t n_held() const { return n_held_; }
    int32_t lowest_free();
    // So that holding as many new numbers cannot fail.
    void reserve(size_t n_more) { counts_.reserve(counts_.size() + n_more); }

private:
    std::vector<uint32_t> counts_;
    size_t n_held_ = 0, search_from_ = 0;
};

class KvCache {
public:
    struct Row {
        int32_t position;
        int32_t cell;   // the same in every sequence that got this row by sharing, so that it counts once
        int32_t token;  // or kNoToken, if decoding it again after the rows before would not give this row
        Groups lost;
    };

    struct State {
        size_t n_rows;  // before it
        int32_t id;
        bool is_checkpoint;  // else it lasts until the sequence is decoded further
    };

    struct Sequence {
        std::vector<Row> rows;
        std::vector<std::vector<int32_t>>
            pages;                  // for each group of layers; kNoPage only if its rows are all lost
        size_t checkpoint = 0;      // the last prompt's end, whose window is kept too
        std::vector<State> states;  // in order
    };

    struct Limits {
        size_t n_ctx = SIZE_MAX, n_per_sequence = SIZE_MAX;
        // Of the states and the pages. Those hold more than the tokens: a sequence has a partly filled one.
        size_t n_bytes = SIZE_MAX;
    };

    // Changes to some sequences, which are undone unless they are committed.
    class Transaction {
    public:
        explicit Transaction(KvCache &cache) : cache_(cache) {}
        Transaction(const Transaction &) = delete;
        ~Transaction();

        // Call once before a sequence changes. It loses its rows from `n_kept` on, and may then only grow.
        void include(int32_t id, size_t n_kept);
        // The cache's token count, once the rows that were dropped are gone for good.
        size_t token_count() const;
        void commit() { is_committed_ = true; }

    private:
        struct Saved {
            int32_t id;
            size_t n_kept;
            Sequence tail;  // the dropped rows, all pages that hold any, and all states
        };

        KvCache &cache_;
        std::vector<Saved> saved_;
        bool is_committed_ = false;
    };

    explicit KvCache(ggml_cache *store);

    size_t token_count() const { return cells_.n_held(); }
    size_t page_count() const;
    size_t bytes_per_token() const;
    void set_limits(const Limits &limits) { limits_ = limits; }
    // Each throws ContextFull.
    void check_token_count(size_t n_held, size_t n_new) const;
    void check_length(int32_t id, size_t n_rows) const;

    std::vector<int32_t> ids() const;
    // Empty for an id that holds nothing.
    const Sequence &sequence(int32_t id) const;
    size_t n_rows_before(int32_t id, int32_t position) const;

    // Makes room for one more row, for the engine to write.
    void append(int32_t id, int32_t position, int32_t token, Groups lost = 0);
    // Adds rows of `source` to the end of `target`.
    void append_shared(int32_t source, size_t first_row, size_t n_rows, int32_t target);

    // Drops positions in [p0, p1). A negative id is every sequence, and a negative bound is open.
    void remove(int32_t id, int32_t p0, int32_t p1);

    // Each of these happens whole or not at all. `copy` adds to what the target holds, in position order.
    void copy(int32_t source, int32_t target, int32_t p0, int32_t p1);
    // Position p becomes p / divisor + delta, and a row that falls below 0 is dropped.
    void move(int32_t id, int32_t p0, int32_t p1, int32_t divisor, int32_t delta);

    // A row is bytes_per_token() long: for each group its keys, then its values, as the engine gives them.
    void read_row(int32_t id, size_t row, uint8_t *bytes) const;
    void write_last_row(int32_t id, const uint8_t *bytes);

    // Windows.
    Groups windowed_groups() const;
    void set_checkpoint(int32_t id) noexcept;
    // Keeps the windows that end at the sequence's end, at its checkpoint, and at each of `also`.
    void free_unseen(int32_t id, std::initializer_list<size_t> also = {}) noexcept;
    // The rows to decode again before a token can follow the first n_rows. Throws if their tokens are not
    // known.
    std::pair<size_t, size_t> rows_to_replay(int32_t id, size_t n_rows) const;
    // Gives rows their pages back, and once they are written, their standing.
    void make_room_again(int32_t id, size_t begin, size_t end);
    void mark_found(int32_t id, size_t begin, size_t end);
    void set_tokens(int32_t id, const std::vector<int32_t> &tokens);

    // States.
    size_t state_bytes() const { return ggml_cache_state_bytes(store_); }
    bool has_states() const { return state_bytes() > 0; }
    size_t state_count() const { return states_.n_held(); }
    // The most rows, up to n_rows, that a token can follow with no state computed again.
    size_t resumable(int32_t id, size_t n_rows) const;
    // GGML_NONE before the first row.
    int32_t state_at(int32_t id, size_t n_rows) const;
    // A new one for the engine to write, in place of any that is there.
    int32_t add_state(int32_t id, size_t n_rows, bool is_checkpoint);
    void drop_state(int32_t id, size_t n_rows) noexcept;
    // A run has gone on from n_rows. Of the states up to there, only a few checkpoints stay.
    void pass_states(int32_t id, size_t n_rows) noexcept;
    void copy_state(int32_t source, size_t source_rows, int32_t id, size_t n_rows, bool is_checkpoint);
    void read_state(int32_t id, size_t n_rows, uint8_t *bytes) const;
    void write_state(int32_t id, size_t n_rows, bool is_checkpoint, const uint8_t *bytes);

private:
    struct Pick {
        const Sequence *sequence;
        size_t row;
        int32_t position;  // that the row is sorted by
    };

    // A sequence that no id names. It gives back its pages when it goes.
    struct Draft : Sequence {
        explicit Draft(KvCache &owner) : cache(owner) { pages.resize(cache.pages_.size()); }
        Draft(const Draft &) = delete;
        ~Draft() { cache.release(*this, 0, 0); }
        KvCache &cache;
    };

    std::pair<size_t, size_t> rows_in(int32_t id, int32_t p0, int32_t p1) const;
    void append_rows(const Sequence &from, size_t first_row, size_t n_rows, Sequence &to);
    void gather(const std::vector<Pick> &picks, Sequence &to);
    void reposition(Sequence &sequence, const std::vector<Pick> &picks);
    size_t key_bytes(size_t group) const;
    Sequence &open(int32_t id);
    size_t row_bytes(size_t group) const;
    void check_bytes(size_t n_more) const;
    int32_t take_page(size_t group);
    void release_page(size_t group, int32_t page) noexcept;
    void release(Sequence &sequence, size_t n_rows_kept, size_t n_pages_kept) noexcept;
    void truncate(Sequence &sequence, size_t n_rows) noexcept;
    // Makes the page of `row` this sequence's own; it may be the page after the last. `spared` groups need
    // none.
    void own_page(Sequence &sequence, size_t row, Groups spared);
    void hold_page(size_t group, int32_t page);
    size_t window_of(size_t group) const;
    static Groups lost_by_all(const Sequence &sequence, size_t first_row, size_t n_rows);
    static void forget_tokens(Sequence &sequence, size_t first_row);
    void copy_rows(const Sequence &source, size_t from, const Sequence &target, size_t to, size_t n_rows);
    void remove_rows(Sequence &sequence, size_t begin, size_t end);
    static bool has_same_past(const Sequence &from, size_t first_row, const Sequence &to);
    void drop_states(Sequence &sequence, size_t after, size_t last = SIZE_MAX) noexcept;
    void share_state(const State &state, size_t n_rows, Sequence &to);

    ggml_cache *store_;
    std::vector<Counts> pages_;  // for each group
    Limits limits_;
    Counts cells_, states_;
    std::map<int32_t, Sequence> sequences_;
};

}  // namespace llama_cpp

#include "context.h"

#include <algorithm>
#include <numeric>
#include <string>

namespace llama_cpp {

Context::Context(const Pass &pass, const Options &options)
    : options_(options),
      store_(make_owned(ggml_cache_free, ggml_cache_new, options.type_k, options.type_v)),
      planned_(plan(pass)),
      cache_(store_.get()) {}

Context::Planned Context::plan(const Pass &pass) const {
    const ggml_plan_options options{options_.backends.data(),
                                    static_cast<int32_t>(options_.backends.size()),
                                    options_.n_ubatch,
                                    std::max(options_.n_threads, options_.n_threads_batch),
                                    store_.get(),
                                    options_.attends_on_last};
    Planned planned{make_owned(ggml_plan_free, ggml_plan_new, pass.graph, pass.output, &options), 1,
                    pass.embedding_width, pass.sees_ahead};
    ggml_shape shape;
    ggml_type type;
    check(ggml_graph_type(pass.graph, pass.output, &type));
    check(ggml_graph_shape(pass.graph, pass.output, &shape));
    if (type != GGML_TYPE_F32 || shape.ne[shape.n_dims - 1] != GGML_TOKENS)
        throw std::invalid_argument("A model's output is F32, with a row for each token.");
    for (int dim = 0; dim + 1 < shape.n_dims; dim++)
        planned.output_width *= static_cast<size_t>(shape.ne[dim]);
    return planned;
}

void Context::decode(const Batch &batch, bool rewind, float *result, ggml_control control) {
    {
        KvCache::Transaction transaction(cache_);
        admit(batch, rewind, transaction, control);
        for (size_t begin = 0, end; begin < batch.size(); begin = end) {
            end = batch.piece_end(begin, static_cast<size_t>(options_.n_ubatch));
            result += decode_piece(batch, begin, end, result, control) * output_width();
        }
        transaction.commit();
    }
    for (const Admitted &each : admitted_) {
        if (each.prompt_end) cache_.set_checkpoint(each.id);
        cache_.free_unseen(each.id);
    }
}

const Context::Admitted &Context::admitted(int32_t id) const {
    return *std::partition_point(admitted_.begin(), admitted_.end(),
                                 [&](const Admitted &each) { return each.id < id; });
}

void Context::replay(int32_t id, size_t n_rows, const ggml_control &control) {
    const auto [first, last] = cache_.rows_to_replay(id, n_rows);
    if (first < last && planned_.embedding_width)
        throw std::invalid_argument(
            "After this rewind the model must compute earlier tokens again, so decode a token before any "
            "embeddings.");
    for (size_t begin = first, end; begin < last; begin = end) {
        end = std::min(last, begin + static_cast<size_t>(options_.n_ubatch));
        cache_.make_room_again(id, begin, end);
        clear_piece();
        add_segment(id, begin);
        segments_[0].n_tokens = static_cast<int32_t>(end - begin);
        for (size_t row = begin; row < end; row++) {
            tokens_.push_back(cache_.sequence(id).rows[row].token);
            positions_.push_back(cache_.sequence(id).rows[row].position);
        }
        states_after_.assign(end - begin, GGML_NONE);
        if (cache_.has_states()) states_after_.back() = cache_.add_state(id, end, end == last);
        try {
            run_piece(nullptr, control);
        } catch (...) {
            cache_.drop_state(id, end);
            throw;
        }
        if (begin > first) cache_.drop_state(id, begin);
        cache_.mark_found(id, begin, end);
        cache_.free_unseen(id, {end, n_rows});
    }
}

void Context::share(int32_t source, size_t first_row, size_t n_rows, int32_t target, size_t n_kept) {
    check_sequence_id(source);
    check_sequence_id(target);
    const size_t n_held = cache_.sequence(source).rows.size();
    if (source == target || first_row > n_held || n_rows > n_held - first_row ||
        n_kept > cache_.sequence(target).rows.size()) {
        throw std::invalid_argument(
            "A sequence can only share rows that it holds, and with another sequence.");
    }
    cache_.check_length(target, n_kept + n_rows);
    KvCache::Transaction transaction(cache_);
    transaction.include(target, n_kept);
    if (n_rows) check_next_position(target, cache_.sequence(source).rows[first_row].position);
    cache_.append_shared(source, first_row, n_rows, target);
    transaction.commit();
}

void Context::restore(int32_t id, const std::vector<int32_t> &positions, const std::vector<Groups> &lost,
                      const uint8_t *rows) {
    check_sequence_id(id);
    const size_t n_held = cache_.sequence(id).rows.size();
    cache_.check_token_count(cache_.token_count(), positions.size());
    cache_.check_length(id, n_held + positions.size());
    KvCache::Transaction transaction(cache_);
    transaction.include(id, n_held);
    for (size_t i = 0; i < positions.size(); i++) {
        check_next_position(id, positions[i]);
        cache_.append(id, positions[i], kNoToken, i < lost.size() ? lost[i] & cache_.windowed_groups() : 0);
        cache_.write_last_row(id, rows);
        rows += cache_.bytes_per_token();
    }
    transaction.commit();
}

// Edits may leave rows at the same position, which a decode never adds.
void Context::check_next_position(int32_t id, int32_t position) const {
    const std::vector<KvCache::Row> &rows = cache_.sequence(id).rows;
    if (position < (rows.empty() ? 0 : rows.back().position))
        throw std::invalid_argument("The rows of sequence " + std::to_string(id) + " are out of order.");
}

// Checks the whole batch before any of it is computed.
void Context::admit(const Batch &batch, bool rewind, KvCache::Transaction &transaction,
                    const ggml_control &control) {
    if (batch.embedding_width() != planned_.embedding_width) {
        throw std::invalid_argument("The batch has " + std::to_string(batch.embedding_width()) +
                                    " floats for each token, but the model reads " +
                                    std::to_string(planned_.embedding_width) + ".");
    }
    if (planned_.sees_ahead && batch.piece_end(0, static_cast<size_t>(options_.n_ubatch)) < batch.size()) {
        throw std::invalid_argument(
            "Without causal attention a batch is computed at once. So it can have n_ubatch=" +
            std::to_string(options_.n_ubatch) + " tokens, and this one has " + std::to_string(batch.size()) +
            ". If any is in several sequences, all must be in the same ones.");
    }

    struct End {
        size_t n_rows;
        int32_t position;
        size_t n_new, n_wanted;
    };
    std::map<int32_t, End> ends;
    for (size_t i = 0; i < batch.size(); i++) {
        const int32_t position = batch.positions[i];
        if (position < 0)
            throw std::invalid_argument("The position " + std::to_string(position) + " is negative.");
        for (const int32_t id : batch.sequences(i)) {
            const auto [entry, is_new] = ends.try_emplace(id);
            End &end = entry->second;
            if (is_new) {
                const std::vector<KvCache::Row> &rows = cache_.sequence(id).rows;
                end.n_rows = rewind && ends.size() == 1 ? cache_.n_rows_before(id, position) : rows.size();
                end.position = end.n_rows ? rows[end.n_rows - 1].position : -1;
                replay(id, end.n_rows, control);
                transaction.include(id, end.n_rows);
            }
            if (position <= end.position) {
                throw std::invalid_argument("Token " + std::to_string(i) + " of the batch has position " +
                                            std::to_string(position) + ", but sequence " +
                                            std::to_string(id) + " already reaches " +
                                            std::to_string(end.position) +
                                            ". Positions must rise; kv_cache_seq_rm drops the old ones.");
            }
            end = {end.n_rows + 1, position, end.n_new + 1, end.n_wanted + batch.wanted[i]};
        }
    }

    cache_.check_token_count(transaction.token_count(), batch.size());
    admitted_.clear();
    for (const auto &[id, end] : ends) {
        cache_.check_length(id, end.n_rows);
        // A short run that goes on from others, and whose logits are all wanted, is a draft. The state before
        // it and the rows kept before a window serve its rewind.
        const size_t start = end.n_rows - end.n_new;
        const bool is_draft =
            start > 0 && end.n_new > 1 && end.n_new == end.n_wanted && end.n_new <= kPageRows;
        admitted_.push_back({id, end.n_new > 1 && !is_draft ? end.n_rows : 0, is_draft ? start : 0});
    }
}

void Context::clear_piece() {
    for (auto *each : {&tokens_, &positions_, &outputs_, &segment_ids_, &states_after_}) each->clear();
    segments_.clear();
    embeddings_.clear();
}

void Context::add_segment(int32_t id, size_t first_row) {
    segment_ids_.push_back(id);
    segments_.push_back({0, static_cast<int32_t>(first_row), nullptr,
                         cache_.has_states() ? cache_.state_at(id, first_row) : GGML_NONE, nullptr});
}

// The token is its sequence's last row so far.
int32_t Context::state_after(const Batch &batch, size_t token, int32_t id, bool ends_segment) {
    const size_t n_rows = cache_.sequence(id).rows.size();
    const Keep keep = !batch.kept.empty()                 ? batch.kept[token]
                      : n_rows == admitted(id).prompt_end ? Keep::kAsCheckpoint
                                                          : Keep::kNot;
    return ends_segment || keep != Keep::kNot ? cache_.add_state(id, n_rows, keep == Keep::kAsCheckpoint)
                                              : GGML_NONE;
}

void Context::run_piece(float *result, ggml_control control) {
    page_lists_.clear();
    for (const int32_t id : segment_ids_)
        for (const std::vector<int32_t> &pages : cache_.sequence(id).pages)
            page_lists_.push_back(pages.data());
    const int32_t *states_after = states_after_.data();
    for (size_t i = 0; i < segments_.size(); states_after += segments_[i++].n_tokens) {
        segments_[i].pages = page_lists_.data() + i * page_lists_.size() / segments_.size();
        segments_[i].states_after = states_after;
    }

    control.n_threads = positions_.size() == 1 ? options_.n_threads : options_.n_threads_batch;
    const ggml_run run{static_cast<int32_t>(positions_.size()),
                       tokens_.data(),
                       embeddings_.data(),
                       positions_.data(),
                       static_cast<int32_t>(segments_.size()),
                       segments_.data(),
                       static_cast<int32_t>(outputs_.size()),
                       outputs_.data(),
                       result,
                       control,
                       nullptr};
    check(ggml_plan_run(planned_.plan.get(), &run));
}

size_t Context::decode_piece(const Batch &batch, size_t begin, size_t end, float *result,
                             ggml_control control) {
    // The engine wants each sequence's tokens together.
    const auto owner = [&](size_t token) { return *batch.sequences(token).begin(); };
    order_.resize(end - begin);
    std::iota(order_.begin(), order_.end(), begin);
    std::sort(order_.begin(), order_.end(),
              [&](size_t a, size_t b) { return std::pair(owner(a), a) < std::pair(owner(b), b); });

    clear_piece();
    places_.resize(end - begin);
    for (const size_t token : order_) {
        const int32_t id = owner(token);
        if (segment_ids_.empty() || segment_ids_.back() != id)
            add_segment(id, cache_.sequence(id).rows.size());
        segments_.back().n_tokens++;
        cache_.append(id, batch.positions[token],
                      batch.tokens.empty() || planned_.sees_ahead ? kNoToken : batch.tokens[token]);
        places_[token - begin] = static_cast<int32_t>(positions_.size());
        if (const size_t width = batch.embedding_width()) {
            const float *row = &batch.embeddings[token * width];
            embeddings_.insert(embeddings_.end(), row, row + width);
        } else {
            tokens_.push_back(batch.tokens[token]);
        }
        positions_.push_back(batch.positions[token]);
        const bool ends_segment =
            positions_.size() == order_.size() || owner(order_[positions_.size()]) != id;
        states_after_.push_back(cache_.has_states() ? state_after(batch, token, id, ends_segment)
                                                    : GGML_NONE);
    }
    for (size_t token = begin; token < end; token++)
        if (batch.wanted[token]) outputs_.push_back(places_[token - begin]);

    run_piece(result, control);

    for (size_t i = 0; i < segments_.size(); i++) {
        const size_t draft_start = batch.kept.empty() ? admitted(segment_ids_[i]).draft_start : 0;
        cache_.pass_states(segment_ids_[i],
                           draft_start ? draft_start - 1 : static_cast<size_t>(segments_[i].first_row));
    }
    for (const int32_t id : batch.sequences(begin)) {
        if (id == owner(begin)) continue;
        const size_t n_held = cache_.sequence(id).rows.size();
        cache_.append_shared(owner(begin), static_cast<size_t>(segments_[0].first_row), end - begin, id);
        cache_.pass_states(id, n_held);
    }
    return outputs_.size();
}

}  // namespace llama_cpp

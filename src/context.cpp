#include "context.h"

#include <algorithm>
#include <numeric>
#include <string>

namespace llama_cpp {
namespace {

Owned<ggml_plan> make_plan(const ggml_graph *graph, ggml_id output, const Context::Options &options,
                           ggml_cache *store) {
    const ggml_plan_options plan{options.backends.data(), static_cast<int32_t>(options.backends.size()),
                                 options.n_ubatch, std::max(options.n_threads, options.n_threads_batch),
                                 store};
    return make_owned(ggml_plan_free, ggml_plan_new, graph, output, &plan);
}

}  // namespace

Context::Context(const ggml_graph *graph, ggml_id output, const Options &options)
    : options_(options),
      store_(make_owned(ggml_cache_free, ggml_cache_new, options.type_k, options.type_v)),
      plan_(make_plan(graph, output, options, store_.get())),
      cache_(store_.get()) {
    ggml_shape shape;
    check(ggml_graph_shape(graph, output, &shape));
    for (int dim = 0; dim + 1 < shape.n_dims; dim++) output_width_ *= static_cast<size_t>(shape.ne[dim]);
}

void Context::set_limits(size_t n_ctx, size_t n_per_sequence, size_t n_bytes) {
    cache_.limit_bytes(n_bytes);
    n_ctx_ = n_ctx;
    n_per_sequence_ = n_per_sequence;
}

void Context::decode(const Batch &batch, bool rewind, float *result, ggml_control control) {
    KvCache::Transaction transaction(cache_);
    admit(batch, rewind, transaction);
    for (size_t begin = 0, end; begin < batch.size(); begin = end) {
        end = batch.piece_end(begin, static_cast<size_t>(options_.n_ubatch));
        result += decode_piece(batch, begin, end, result, control) * output_width_;
    }
    transaction.commit();
}

void Context::share(int32_t source, int32_t target, size_t n_rows) {
    check_sequence_id(source);
    check_sequence_id(target);
    if (source == target || n_rows > cache_.sequence(source).rows.size()) {
        throw std::invalid_argument(
            "A sequence can only share rows that it holds, and with another sequence.");
    }
    KvCache::Transaction transaction(cache_);
    transaction.include(target, 0);
    cache_.append_shared(source, 0, n_rows, target);
    transaction.commit();
}

// Checks the whole batch before any of it is computed.
void Context::admit(const Batch &batch, bool rewind, KvCache::Transaction &transaction) {
    struct End {
        size_t n_rows;
        int32_t position;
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
                transaction.include(id, end.n_rows);
            }
            if (position <= end.position) {
                throw std::invalid_argument("Token " + std::to_string(i) + " of the batch has position " +
                                            std::to_string(position) + ", but sequence " +
                                            std::to_string(id) + " already reaches " +
                                            std::to_string(end.position) +
                                            ". Positions must rise; kv_cache_seq_rm drops the old ones.");
            }
            end = {end.n_rows + 1, position};
        }
    }

    const size_t n_held = transaction.token_count();
    if (n_held + batch.size() > n_ctx_) {
        throw ContextFull("The cache would hold " + std::to_string(n_held + batch.size()) + " tokens (" +
                          std::to_string(batch.size()) + " of them new), but n_ctx is " +
                          std::to_string(n_ctx_) + ". Drop some, or raise n_ctx.");
    }
    for (const auto &[id, end] : ends) {
        if (end.n_rows <= n_per_sequence_) continue;
        throw ContextFull("Sequence " + std::to_string(id) + " would hold " + std::to_string(end.n_rows) +
                          " tokens, but one holds at most " + std::to_string(n_per_sequence_) +
                          " (the trained length, unless n_ctx is set). Drop some, or set n_ctx.");
    }
}

size_t Context::decode_piece(const Batch &batch, size_t begin, size_t end, float *result,
                             ggml_control control) {
    // The engine wants each sequence's tokens together.
    const auto owner = [&](size_t token) { return *batch.sequences(token).begin(); };
    order_.resize(end - begin);
    std::iota(order_.begin(), order_.end(), begin);
    std::sort(order_.begin(), order_.end(),
              [&](size_t a, size_t b) { return std::pair(owner(a), a) < std::pair(owner(b), b); });

    for (auto *each : {&tokens_, &positions_, &outputs_, &segment_ids_}) each->clear();
    segments_.clear();
    places_.resize(end - begin);
    for (const size_t token : order_) {
        const int32_t id = owner(token);
        if (segment_ids_.empty() || segment_ids_.back() != id) {
            segment_ids_.push_back(id);
            segments_.push_back({0, static_cast<int32_t>(cache_.sequence(id).rows.size()), nullptr});
        }
        segments_.back().n_tokens++;
        cache_.append(id, batch.positions[token]);
        places_[token - begin] = static_cast<int32_t>(tokens_.size());
        tokens_.push_back(batch.tokens[token]);
        positions_.push_back(batch.positions[token]);
    }
    for (size_t token = begin; token < end; token++)
        if (batch.wanted[token]) outputs_.push_back(places_[token - begin]);

    page_lists_.clear();
    for (const int32_t id : segment_ids_)
        for (const std::vector<int32_t> &pages : cache_.sequence(id).pages)
            page_lists_.push_back(pages.data());
    for (size_t i = 0; i < segments_.size(); i++)
        segments_[i].pages = page_lists_.data() + i * page_lists_.size() / segments_.size();

    control.n_threads = tokens_.size() == 1 ? options_.n_threads : options_.n_threads_batch;
    const ggml_run run{static_cast<int32_t>(tokens_.size()),
                       tokens_.data(),
                       positions_.data(),
                       static_cast<int32_t>(segments_.size()),
                       segments_.data(),
                       static_cast<int32_t>(outputs_.size()),
                       outputs_.data(),
                       result,
                       control};
    check(ggml_plan_run(plan_.get(), &run));

    for (const int32_t id : batch.sequences(begin))
        if (id != owner(begin))
            cache_.append_shared(owner(begin), static_cast<size_t>(segments_[0].first_row), end - begin, id);
    return outputs_.size();
}

}  // namespace llama_cpp

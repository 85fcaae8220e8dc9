// Decodes batches: a plan, its KV cache, and the limits on both.
#pragma once

#include "batch.h"
#include "kv_cache.h"

namespace llama_cpp {

struct ContextFull : std::runtime_error {
    using std::runtime_error::runtime_error;
};

class Context {
public:
    struct Options {
        std::vector<ggml_backend *> backends;
        int32_t n_ubatch, n_threads, n_threads_batch;
        ggml_type type_k, type_v;
    };

    Context(const ggml_graph *graph, ggml_id output, const Options &options);

    size_t output_width() const { return output_width_; }
    KvCache &cache() { return cache_; }
    const ggml_profile *start_profile() { return ggml_plan_start_profile(plan_.get()); }

    void set_limits(size_t n_ctx, size_t n_per_sequence, size_t n_bytes);

    // Writes a row of `result` for each wanted token. With `rewind`, the first token's sequence first drops
    // what it holds from that token's position on. A failure leaves the cache as it was.
    void decode(const Batch &batch, bool rewind, float *result, ggml_control control);

    // Makes `target` the first rows of `source`.
    void share(int32_t source, int32_t target, size_t n_rows);

private:
    void admit(const Batch &batch, bool rewind, KvCache::Transaction &transaction);
    // Returns how many rows of `result` it wrote.
    size_t decode_piece(const Batch &batch, size_t begin, size_t end, float *result, ggml_control control);

    const Options options_;
    const Owned<ggml_cache> store_;
    const Owned<ggml_plan> plan_;
    KvCache cache_;
    size_t output_width_ = 1;
    size_t n_ctx_ = SIZE_MAX, n_per_sequence_ = SIZE_MAX;

    // The piece that the engine reads. They keep their memory from one decode to the next.
    std::vector<size_t> order_;
    std::vector<int32_t> tokens_, positions_, outputs_, places_, segment_ids_;
    std::vector<ggml_segment> segments_;
    std::vector<const int32_t *> page_lists_;
};

}  // namespace llama_cpp

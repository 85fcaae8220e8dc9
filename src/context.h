// Decodes batches: a plan and its KV cache.
#pragma once

#include "batch.h"
#include "kv_cache.h"

namespace llama_cpp {

class Context {
public:
    struct Options {
        std::vector<ggml_backend *> backends;
        int32_t n_ubatch, n_threads, n_threads_batch;
        ggml_type type_k, type_v;
        bool attends_on_last;
    };

    struct Pass {
        const ggml_graph *graph;
        ggml_id output;
        size_t embedding_width;  // 0 if it reads token ids
        bool sees_ahead;         // in any attention op
    };

    Context(const Pass &pass, const Options &options);

    // Runs another graph over the same cache from now on. A failure leaves the old one.
    void plan_again(const Pass &pass) { planned_ = plan(pass); }

    size_t output_width() const { return planned_.output_width; }
    KvCache &cache() { return cache_; }
    const ggml_profile *start_profile() { return ggml_plan_start_profile(planned_.plan.get()); }

    // Writes a row of `result` for each wanted token. With `rewind`, the first token's sequence first drops
    // what it holds from that token's position on. A failure leaves the cache as it was.
    void decode(const Batch &batch, bool rewind, float *result, ggml_control control);

    // Computes now what the sequence's next token would need again, since an edit is about to rule that out.
    void catch_up(int32_t id, const ggml_control &control) {
        replay(id, cache_.sequence(id).rows.size(), control);
    }

    // `target` keeps its first n_kept rows, and then gets those of `source`.
    void share(int32_t source, size_t first_row, size_t n_rows, int32_t target, size_t n_kept);
    // Appends rows that KvCache::read_row gave.
    void restore(int32_t id, const std::vector<int32_t> &positions, const std::vector<Groups> &lost,
                 const uint8_t *rows);

private:
    struct Planned {
        Owned<ggml_plan> plan;
        size_t output_width, embedding_width;
        bool sees_ahead;
    };

    // Rows are counted from the sequence's first, and 0 is none.
    struct Admitted {
        int32_t id;
        size_t prompt_end, draft_start;
    };

    const Admitted &admitted(int32_t id) const;
    Planned plan(const Pass &pass) const;
    void check_next_position(int32_t id, int32_t position) const;
    void admit(const Batch &batch, bool rewind, KvCache::Transaction &transaction,
               const ggml_control &control);
    // Computes again what a token after the first n_rows needs, and window or recurrent layers do not have.
    void replay(int32_t id, size_t n_rows, const ggml_control &control);
    void clear_piece();
    void add_segment(int32_t id, size_t first_row);
    int32_t state_after(const Batch &batch, size_t token, int32_t id, bool ends_segment);
    void run_piece(float *result, ggml_control control);
    // Returns how many rows of `result` it wrote.
    size_t decode_piece(const Batch &batch, size_t begin, size_t end, float *result, ggml_control control);

    const Options options_;
    const Owned<ggml_cache> store_;
    Planned planned_;
    KvCache cache_;

    // The piece that the engine reads. They keep their memory from one decode to the next.
    std::vector<size_t> order_;
    std::vector<int32_t> tokens_, positions_, outputs_, places_, segment_ids_, states_after_;
    std::vector<float> embeddings_;
    std::vector<ggml_segment> segments_;
    std::vector<const int32_t *> page_lists_;
    std::vector<Admitted> admitted_;  // each sequence of the batch, in order
};

}  // namespace llama_cpp

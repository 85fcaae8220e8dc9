// The engine's objects as Python holds them. Each keeps alive all that it points into.
#pragma once

#include <algorithm>
#include <vector>

#include "engine.h"

namespace llama_cpp {

struct File {
    Owned<ggml_gguf> file;
    bool is_mapped;
    bool has_weights = false;
};

struct Backend {
    Owned<ggml_backend> backend;
};

// From NumPy's order.
inline ggml_shape shape_from(const std::vector<int64_t> &sizes) {
    if (sizes.empty() || sizes.size() > GGML_MAX_DIMS)
        throw std::invalid_argument("A shape has from one to four dimensions.");
    ggml_shape shape{static_cast<int32_t>(sizes.size()), {1, 1, 1, 1}};
    std::reverse_copy(sizes.begin(), sizes.end(), shape.ne);
    return shape;
}

using Backends = std::vector<std::shared_ptr<Backend>>;

inline std::vector<ggml_backend *> handles_of(const Backends &backends) {
    std::vector<ggml_backend *> found;
    for (const auto &backend : backends) {
        if (!backend) throw std::invalid_argument("A back end cannot be None.");
        found.push_back(backend->backend.get());
    }
    return found;
}

struct Weight {
    std::shared_ptr<const void> data;  // a File, or its own values
    std::shared_ptr<Backend> backend;
    std::shared_ptr<Backend> fallback;  // where loading may have moved it
    Owned<ggml_weight> weight;
};

struct Graph {
    std::vector<std::shared_ptr<Weight>> weights;
    Owned<ggml_graph> graph = make_owned(ggml_graph_free, ggml_graph_new);
    std::vector<size_t> input_bytes;  // of each ggml_input
    size_t embedding_width = 0;
    bool sees_ahead = false;
};

}  // namespace llama_cpp

// The engine's objects as Python holds them. Each keeps alive all that it points into.
#pragma once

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

struct Weight {
    std::shared_ptr<const void> data;  // a File, or its own values
    std::shared_ptr<Backend> backend;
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

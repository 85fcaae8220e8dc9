#include <algorithm>

#include "bindings/bindings.h"
#include "bindings/handles.h"

namespace llama_cpp {
namespace {

using Floats = Dense<float>;

template <class Op, class... Arguments>
ggml_id add_node(Graph &self, Op op, Arguments... arguments) {
    ggml_id id;
    check(op(self.graph.get(), arguments..., &id));
    return id;
}

template <auto Op, class... Arguments>
ggml_id bound(Graph &self, Arguments... arguments) {
    return add_node(self, Op, arguments...);
}

py::tuple shape_of(const Graph &self, ggml_id x) {
    ggml_shape shape;
    check(ggml_graph_shape(self.graph.get(), x, &shape));
    return py::cast(std::vector(std::make_reverse_iterator(shape.ne + shape.n_dims),
                                std::make_reverse_iterator(shape.ne + 0)));
}

ggml_id use_weight(Graph &self, const std::shared_ptr<Weight> &weight) {
    self.weights.push_back(weight);
    return add_node(self, ggml_use_weight, weight->weight.get());
}

ggml_type type_of(const Graph &self, ggml_id x) {
    ggml_type type;
    check(ggml_graph_type(self.graph.get(), x, &type));
    return type;
}

template <auto Op>
ggml_id shaped(Graph &self, ggml_id x, const std::vector<int64_t> &sizes) {
    const ggml_shape shape = shape_from(sizes);
    return add_node(self, Op, x, &shape);
}

ggml_id input(Graph &self, ggml_type type, const std::vector<int64_t> &sizes) {
    const ggml_shape shape = shape_from(sizes);
    self.input_bytes.reserve(self.input_bytes.size() + 1);
    const ggml_id id = add_node(self, ggml_input, type, &shape);
    self.input_bytes.push_back(static_cast<size_t>(shape.ne[0] * shape.ne[1] * shape.ne[2] * shape.ne[3] *
                                                   ggml_type_lookup(type)->block_bytes));
    return id;
}

ggml_id permute(Graph &self, ggml_id x, const std::array<int32_t, GGML_MAX_DIMS> &dims) {
    return add_node(self, ggml_permute, x, dims.data());
}

using Pair = std::array<int32_t, 2>;

ggml_id im2col(Graph &self, ggml_id x, int32_t n_dims, Pair kernel, Pair stride, Pair padding, Pair dilation,
               ggml_type type) {
    const ggml_im2col_params params{n_dims,
                                    {kernel[0], kernel[1]},
                                    {stride[0], stride[1]},
                                    {padding[0], padding[1]},
                                    {dilation[0], dilation[1]},
                                    type};
    return add_node(self, ggml_im2col, x, &params);
}

ggml_id embeddings(Graph &self, int32_t width) {
    if (self.embedding_width) throw std::invalid_argument("A graph has one input of embeddings.");
    const ggml_id id = add_node(self, ggml_embeddings, width);
    self.embedding_width = static_cast<size_t>(width);
    return id;
}

ggml_id rope(Graph &self, ggml_id x, ggml_id positions, const std::optional<Floats> &factors, int32_t n_dims,
             float base, float scale, float gain, bool pairs_halves) {
    if (factors && factors->size() != n_dims / 2)
        throw std::invalid_argument("RoPE needs one factor for each pair.");
    const ggml_rope_params params{n_dims,      base, scale, gain, factors ? factors->data() : nullptr,
                                  pairs_halves};
    return add_node(self, ggml_rope, x, positions, &params);
}

int64_t size_along(const Graph &self, ggml_id x, int dim) {
    ggml_shape shape;
    check(ggml_graph_shape(self.graph.get(), x, &shape));
    return shape.ne[dim];
}

ggml_id attention(Graph &self, ggml_id q, ggml_id k, ggml_id v, float scale, bool sees_ahead, int32_t window,
                  float max_bias, float soft_cap, const std::optional<Floats> &sinks) {
    const ggml_attention_params params{scale, sees_ahead, window, max_bias, soft_cap};
    if (sinks && sinks->size() != size_along(self, q, 1))
        throw std::invalid_argument("Attention needs one sink for each query head.");
    self.sees_ahead |= sees_ahead;
    return add_node(self, ggml_attention_with_sinks, q, k, v, &params, sinks ? sinks->data() : nullptr);
}

ggml_id gated_delta(Graph &self, ggml_id x, ggml_id steps, ggml_id strengths, const Floats &taps,
                    const Floats &rates, int32_t n_key_heads, int32_t key_size, float eps) {
    if (taps.ndim() != 2 || taps.shape(0) != size_along(self, x, 0) ||
        rates.size() != size_along(self, steps, 0))
        throw std::invalid_argument(
            "gated_delta needs a row of taps for each column of x, and a rate for each step.");
    const auto n_taps = static_cast<int32_t>(std::min<py::ssize_t>(taps.shape(1), INT32_MAX));
    const ggml_gated_delta_params params{n_key_heads, key_size, n_taps, taps.data(), rates.data(), eps};
    return add_node(self, ggml_gated_delta, x, steps, strengths, &params);
}

void load_weights(const Graph &self, int32_t n_threads, const std::shared_ptr<Backend> &fallback) {
    for (const auto &weight : self.weights)
        if (!weight->fallback) weight->fallback = fallback;
    interruptibly(n_threads, [&](const ggml_control &control) {
        check(ggml_graph_load_weights(self.graph.get(), fallback ? fallback->backend.get() : nullptr,
                                      &control));
    });
}

void lock_weights(const Graph &self) {
    const std::vector<std::shared_ptr<Weight>> weights = self.weights;
    without_gil([&] {
        for (const auto &weight : weights) check(ggml_weight_lock(weight->weight.get()));
    });
}

}  // namespace

void bind_graph(py::module_ &module) {
    using py::literals::operator""_a;
    py::class_<Graph>(module, "Graph")
        .def(py::init())
        .def("shape", &shape_of)
        .def("load_weights", &load_weights, "n_threads"_a, "fallback"_a = py::none())
        .def("lock_weights", &lock_weights)
        .def("tokens", &bound<ggml_tokens>)
        .def("embeddings", &embeddings)
        .def("positions", &bound<ggml_positions>)
        .def("weight", &use_weight, py::arg("weight").none(false))
        .def("type", &type_of)
        .def("input", &input)
        .def("reshape", &shaped<ggml_reshape>)
        .def("repeat", &shaped<ggml_repeat>)
        .def("permute", &permute)
        .def("im2col", &im2col)
        .def("view", &bound<ggml_view, ggml_id, int32_t, int64_t, int64_t, int64_t>)
        .def("cpy", &bound<ggml_cpy, ggml_id, ggml_type>)
        .def("get_rows", &bound<ggml_get_rows, ggml_id, ggml_id>)
        .def("add", &bound<ggml_add, ggml_id, ggml_id>)
        .def("mul", &bound<ggml_mul, ggml_id, ggml_id>)
        .def("div", &bound<ggml_div, ggml_id, ggml_id>)
        .def("scale", &bound<ggml_scale, ggml_id, float, float>)
        .def("clamp", &bound<ggml_clamp, ggml_id, float, float>)
        .def("sqr", &bound<ggml_sqr, ggml_id>)
        .def("tanh", &bound<ggml_tanh, ggml_id>)
        .def("sigmoid", &bound<ggml_sigmoid, ggml_id>)
        .def("relu", &bound<ggml_relu, ggml_id>)
        .def("gelu", &bound<ggml_gelu, ggml_id>)
        .def("gelu_quick", &bound<ggml_gelu_quick, ggml_id>)
        .def("gelu_erf", &bound<ggml_gelu_erf, ggml_id>)
        .def("silu", &bound<ggml_silu, ggml_id>)
        .def("sum_rows", &bound<ggml_sum_rows, ggml_id>)
        .def("soft_max", &bound<ggml_soft_max, ggml_id>)
        .def("norm", &bound<ggml_norm, ggml_id, float>)
        .def("rms_norm", &bound<ggml_rms_norm, ggml_id, float>)
        .def("top_k", &bound<ggml_top_k, ggml_id, int32_t>)
        .def("causal_mask", &bound<ggml_causal_mask, ggml_id, int32_t>)
        .def("alibi", &bound<ggml_alibi, ggml_id, float>)
        .def("mul_mat", &bound<ggml_mul_mat, ggml_id, ggml_id>)
        .def("mul_mat_id", &bound<ggml_mul_mat_id, ggml_id, ggml_id, ggml_id>)
        .def("rope", &rope, "x"_a, "positions"_a, "factors"_a, "n_dims"_a, "base"_a, "scale"_a, "gain"_a,
             "pairs_halves"_a = false)
        .def("attention", &attention, "q"_a, "k"_a, "v"_a, "scale"_a, "sees_ahead"_a, "window"_a = 0,
             "max_bias"_a = 0.0f, "soft_cap"_a = 0.0f, "sinks"_a = py::none())
        .def("gated_delta", &gated_delta);
}

}  // namespace llama_cpp

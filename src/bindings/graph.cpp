#include <algorithm>

#include "bindings/bindings.h"
#include "bindings/handles.h"

namespace llama_cpp {
namespace {

std::shared_ptr<Backend> open_cpu(const std::optional<std::string> &isa, bool repack, uint64_t recode_bytes) {
    const ggml_cpu_options options{isa ? isa->c_str() : nullptr, repack, recode_bytes};
    return std::make_shared<Backend>(Backend{make_owned(ggml_backend_free, ggml_backend_cpu_new, &options)});
}

std::vector<std::shared_ptr<Weight>> assign(const std::shared_ptr<Backend> &self,
                                            const std::shared_ptr<File> &file) {
    // Loading gives the pages back, and only a mapping can read them again.
    if (!file->is_mapped && file->has_weights)
        throw std::invalid_argument("A file that was read into memory is loaded once.");
    file->has_weights = true;
    size_t count;
    const ggml_gguf_tensor *tensors = ggml_gguf_tensors(file->file.get(), &count);
    std::vector<std::shared_ptr<Weight>> weights;
    for (size_t i = 0; i < count; i++) {
        weights.push_back(std::make_shared<Weight>(
            Weight{file, self,
                   make_owned(ggml_weight_free, ggml_weight_new, self->backend.get(), tensors + i, true)}));
    }
    return weights;
}

using Floats = py::array_t<float, py::array::c_style | py::detail::npy_api::NPY_ARRAY_ALIGNED_>;

// From NumPy's order.
ggml_shape shape_from(const std::vector<int64_t> &sizes) {
    if (sizes.empty() || sizes.size() > GGML_MAX_DIMS)
        throw std::invalid_argument("A shape has from one to four dimensions.");
    ggml_shape shape{static_cast<int32_t>(sizes.size()), {1, 1, 1, 1}};
    std::reverse_copy(sizes.begin(), sizes.end(), shape.ne);
    return shape;
}

// The array's rows are the bytes of the weight's rows.
std::shared_ptr<Weight> adopt(const std::shared_ptr<Backend> &self, const std::string &name,
                              const py::array &rows, ggml_type type) {
    const ggml_type_info *info = ggml_type_lookup(type);
    const ggml_shape shape = shape_from({rows.shape(), rows.shape() + rows.ndim()});
    const int64_t row_bytes = shape.ne[0] * rows.itemsize();
    if (!info || rows.size() == 0 || row_bytes % info->block_bytes || !(rows.flags() & py::array::c_style))
        throw std::invalid_argument("A weight is a dense array, whose rows are whole blocks of its type.");
    const auto *bytes = static_cast<const uint8_t *>(rows.data());
    const auto copy = std::make_shared<std::pair<std::string, std::vector<uint8_t>>>(
        name, std::vector<uint8_t>(bytes, bytes + rows.nbytes()));
    const ggml_gguf_tensor tensor{
        {copy->first.data(), name.size()},
        type,
        shape.n_dims,
        {row_bytes / info->block_bytes * info->block_weights, shape.ne[1], shape.ne[2], shape.ne[3]},
        copy->second.data(),
        copy->second.size()};
    return std::make_shared<Weight>(Weight{
        copy, self, make_owned(ggml_weight_free, ggml_weight_new, self->backend.get(), &tensor, false)});
}

py::tuple measure(const Backend &self, int32_t n_threads) {
    ggml_ceilings found;
    interruptibly(n_threads, [&](const ggml_control &control) {
        check(ggml_backend_measure(self.backend.get(), &control, &found));
    });
    return py::make_tuple(found.bytes_read, found.int8_multiplies, found.float_multiplies);
}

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

ggml_id attention(Graph &self, ggml_id q, ggml_id k, ggml_id v, float scale, bool sees_ahead, int32_t window,
                  float max_bias, float soft_cap) {
    const ggml_attention_params params{scale, sees_ahead, window, max_bias, soft_cap};
    self.sees_ahead |= sees_ahead;
    return add_node(self, ggml_attention, q, k, v, &params);
}

void load_weights(const Graph &self, int32_t n_threads) {
    interruptibly(n_threads, [&](const ggml_control &control) {
        check(ggml_graph_load_weights(self.graph.get(), nullptr, &control));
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
    py::class_<Weight, std::shared_ptr<Weight>>(module, "Weight");

    py::class_<Backend, std::shared_ptr<Backend>>(module, "Backend")
        .def(py::init(&open_cpu), py::arg("isa") = py::none(), py::arg("repack") = true,
             py::arg("recode_bytes") = 0)
        .def_property_readonly("name",
                               [](const Backend &self) { return ggml_backend_name(self.backend.get()); })
        .def("measure", &measure)
        .def("adopt", &adopt, py::arg("name"), py::arg("rows"), py::arg("type") = ggml_type{GGML_TYPE_F32})
        .def("assign", &assign, py::arg("file").none(false));

    py::class_<Graph>(module, "Graph")
        .def(py::init())
        .def("shape", &shape_of)
        .def("load_weights", &load_weights)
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
             "max_bias"_a = 0.0f, "soft_cap"_a = 0.0f);
}

}  // namespace llama_cpp

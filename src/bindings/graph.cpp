#include <algorithm>

#include "bindings/bindings.h"
#include "bindings/handles.h"

namespace llama_cpp {
namespace {

std::shared_ptr<Backend> open_cpu(const std::optional<std::string> &isa, bool repack) {
    const ggml_cpu_options options{isa ? isa->c_str() : nullptr, repack};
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

std::shared_ptr<Weight> adopt(const std::shared_ptr<Backend> &self, const std::string &name,
                              const Floats &values) {
    if (values.ndim() < 1 || values.ndim() > 2)
        throw std::invalid_argument("A weight is a vector or a matrix.");
    const auto copy = std::make_shared<std::pair<std::string, std::vector<float>>>(
        name, std::vector<float>(values.data(), values.data() + values.size()));
    const auto n_dims = static_cast<int32_t>(values.ndim());
    const ggml_gguf_tensor tensor{{copy->first.data(), name.size()},
                                  GGML_TYPE_F32,
                                  n_dims,
                                  {values.shape(n_dims - 1), n_dims == 2 ? values.shape(0) : 1, 1, 1},
                                  copy->second.data(),
                                  static_cast<size_t>(values.nbytes())};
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

ggml_id reshape(Graph &self, ggml_id x, const std::vector<int64_t> &sizes) {
    if (sizes.size() > GGML_MAX_DIMS) throw std::invalid_argument("A shape has at most four dimensions.");
    ggml_shape shape{static_cast<int32_t>(sizes.size()), {}};
    std::reverse_copy(sizes.begin(), sizes.end(), shape.ne);
    return add_node(self, ggml_reshape, x, &shape);
}

ggml_id embeddings(Graph &self, int32_t width) {
    if (self.embedding_width) throw std::invalid_argument("A graph has one input of embeddings.");
    const ggml_id id = add_node(self, ggml_embeddings, width);
    self.embedding_width = static_cast<size_t>(width);
    return id;
}

ggml_id rope(Graph &self, ggml_id x, ggml_id positions, const std::optional<Floats> &factors, int32_t n_dims,
             float base, float scale, float gain) {
    if (factors && factors->size() != n_dims / 2)
        throw std::invalid_argument("RoPE needs one factor for each pair.");
    const ggml_rope_params params{n_dims, base, scale, gain, factors ? factors->data() : nullptr};
    return add_node(self, ggml_rope, x, positions, &params);
}

ggml_id attention(Graph &self, ggml_id q, ggml_id k, ggml_id v, float scale, bool sees_ahead) {
    const ggml_attention_params params{scale, sees_ahead};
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
    py::class_<Weight, std::shared_ptr<Weight>>(module, "Weight");

    py::class_<Backend, std::shared_ptr<Backend>>(module, "Backend")
        .def(py::init(&open_cpu), py::arg("isa") = py::none(), py::arg("repack") = true)
        .def_property_readonly("name",
                               [](const Backend &self) { return ggml_backend_name(self.backend.get()); })
        .def("measure", &measure)
        .def("adopt", &adopt)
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
        .def("get_rows", &bound<ggml_get_rows, ggml_id, ggml_id>)
        .def("reshape", &reshape)
        .def("add", &bound<ggml_add, ggml_id, ggml_id>)
        .def("mul", &bound<ggml_mul, ggml_id, ggml_id>)
        .def("silu", &bound<ggml_silu, ggml_id>)
        .def("rms_norm", &bound<ggml_rms_norm, ggml_id, float>)
        .def("mul_mat", &bound<ggml_mul_mat, ggml_id, ggml_id>)
        .def("rope", &rope)
        .def("attention", &attention);
}

}  // namespace llama_cpp

// Devices, and the weights that are given to them.
#include "bindings/bindings.h"
#include "bindings/handles.h"

namespace llama_cpp {
namespace {

std::shared_ptr<Backend> open_cpu(const std::optional<std::string> &isa, bool repack, uint64_t recode_bytes) {
    const ggml_cpu_options options{isa ? isa->c_str() : nullptr, repack, recode_bytes};
    return std::make_shared<Backend>(Backend{make_owned(ggml_backend_free, ggml_backend_cpu_new, &options)});
}

int32_t cuda_count() {
    int32_t count;
    without_gil([&] { check(ggml_cuda_count(&count)); });
    return count;
}

py::tuple cuda_describe(int32_t index) {
    ggml_gpu gpu;
    without_gil([&] { check(ggml_cuda_describe(index, &gpu)); });
    return py::make_tuple(gpu.name, gpu.free_bytes, gpu.total_bytes, gpu.most_cache_bytes);
}

std::shared_ptr<Backend> open_cuda(const std::vector<int32_t> &gpus, const std::vector<float> &shares,
                                   const std::optional<std::string> &cublas) {
    if (shares.size() != gpus.size()) throw std::invalid_argument("Each GPU needs a share.");
    const ggml_cuda_options options{static_cast<int32_t>(gpus.size()), gpus.data(), shares.data(),
                                    cublas ? cublas->c_str() : nullptr, false};
    return std::make_shared<Backend>(Backend{make_owned(ggml_backend_free, ggml_backend_cuda_new, &options)});
}

py::tuple metal_describe() {
    ggml_gpu gpu;
    without_gil([&] { check(ggml_metal_describe(&gpu)); });
    return py::make_tuple(gpu.name, gpu.free_bytes, gpu.total_bytes, gpu.most_cache_bytes);
}

std::shared_ptr<Backend> open_metal() {
    const ggml_metal_options options{false};
    return std::make_shared<Backend>(
        Backend{make_owned(ggml_backend_free, ggml_backend_metal_new, &options)});
}

std::vector<std::string> refusals(const Backend &self) {
    std::vector<std::string> found;
    while (const char *next = ggml_backend_refusal(self.backend.get(), static_cast<int32_t>(found.size())))
        found.emplace_back(next);
    return found;
}

std::vector<std::shared_ptr<Weight>> assign(const std::shared_ptr<File> &file, const Backends &backends) {
    size_t count;
    const ggml_gguf_tensor *tensors = ggml_gguf_tensors(file->file.get(), &count);
    const std::vector<ggml_backend *> homes = handles_of(backends);
    if (homes.size() != count) throw std::invalid_argument("Each tensor needs a back end.");
    // Loading gives the pages back, and only a mapping can read them again.
    if (!file->is_mapped && file->has_weights)
        throw std::invalid_argument("A file that was read into memory is loaded once.");
    file->has_weights = true;
    std::vector<std::shared_ptr<Weight>> weights;
    for (size_t i = 0; i < count; i++) {
        weights.push_back(std::make_shared<Weight>(
            Weight{file, backends[i], nullptr,
                   make_owned(ggml_weight_free, ggml_weight_new, homes[i], tensors + i, true)}));
    }
    return weights;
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
    return std::make_shared<Weight>(
        Weight{copy, self, nullptr,
               make_owned(ggml_weight_free, ggml_weight_new, self->backend.get(), &tensor, false)});
}

py::tuple measure(const Backend &self, int32_t n_threads) {
    ggml_ceilings found;
    interruptibly(n_threads, [&](const ggml_control &control) {
        check(ggml_backend_measure(self.backend.get(), &control, &found));
    });
    return py::make_tuple(found.bytes_read, found.int8_multiplies, found.float_multiplies);
}

}  // namespace

void bind_backend(py::module_ &module) {
    using py::literals::operator""_a;
    py::class_<Backend, std::shared_ptr<Backend>>(module, "Backend")
        .def(py::init(&open_cpu), "isa"_a = py::none(), "repack"_a = true, "recode_bytes"_a = 0)
        .def_static("cuda", &open_cuda, "gpus"_a, "shares"_a, "cublas"_a)
        .def_static("metal", &open_metal)
        .def_property_readonly("name",
                               [](const Backend &self) { return ggml_backend_name(self.backend.get()); })
        .def_property_readonly("refusals", &refusals)
        .def("measure", &measure)
        .def("adopt", &adopt, "name"_a, "rows"_a, "type"_a = ggml_type{GGML_TYPE_F32});
    py::class_<Weight, std::shared_ptr<Weight>>(module, "Weight")
        .def_readonly("backend", &Weight::backend)
        .def_property_readonly("has_moved", [](const Weight &self) {
            return ggml_weight_backend(self.weight.get()) != self.backend->backend.get();
        });
    module.def("assign", &assign, py::arg("file").none(false), "backends"_a);
    module.def("cuda_count", &cuda_count);
    module.def("cuda_describe", &cuda_describe);
    module.def("metal_describe", &metal_describe);
}

}  // namespace llama_cpp

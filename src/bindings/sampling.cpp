#include <limits>
#include <stdexcept>

#include "bindings/bindings.h"
#include "sampler.h"

namespace llama_cpp {
namespace {

using Logits = py::array_t<float, py::array::c_style | py::array::forcecast>;

size_t vocabulary_size(const Logits &logits) {
    if (logits.ndim() != 1 || logits.size() > std::numeric_limits<int32_t>::max()) {
        throw std::invalid_argument("The logits must be one row, with a value for each token.");
    }
    return static_cast<size_t>(logits.size());
}

Sampler make_sampler(float temperature, int64_t top_k, double top_p, double min_p, float repeat_penalty,
                     float frequency_penalty, float presence_penalty, uint64_t seed) {
    return Sampler(
        {temperature, top_k, top_p, min_p, {repeat_penalty, frequency_penalty, presence_penalty}, seed});
}

// Keeps the GIL: the call is over sooner than another thread would hand the GIL back.
int32_t sample(const Sampler &sampler, const Logits &logits, const std::vector<int32_t> &recent,
               uint64_t index) {
    return sampler.sample(logits.data(), vocabulary_size(logits), recent, index);
}

py::tuple distribution(const Sampler &sampler, const Logits &logits, const std::vector<int32_t> &recent) {
    const auto items = sampler.distribution(logits.data(), vocabulary_size(logits), recent).items;
    py::array_t<int32_t> ids(static_cast<py::ssize_t>(items.size()));
    py::array_t<float> probabilities(ids.size());
    for (size_t i = 0; i < items.size(); i++) {
        ids.mutable_data()[i] = items[i].id;
        probabilities.mutable_data()[i] = items[i].p;
    }
    return py::make_tuple(ids, probabilities);
}

}  // namespace

void bind_sampling(py::module_ &module) {
    py::class_<Sampler>(module, "Sampler")
        .def(py::init(&make_sampler), py::kw_only(), py::arg("temperature"), py::arg("top_k"),
             py::arg("top_p"), py::arg("min_p"), py::arg("repeat_penalty"), py::arg("frequency_penalty"),
             py::arg("presence_penalty"), py::arg("seed"))
        .def("sample", &sample, py::arg("logits"), py::arg("recent"), py::arg("index"))
        .def("distribution", &distribution, py::arg("logits"), py::arg("recent"));
}

}  // namespace llama_cpp

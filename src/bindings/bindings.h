// What the binding files share.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/gil.h"
#include "ggml.h"

namespace llama_cpp {

namespace py = pybind11;

template <class Item>
using Dense = py::array_t<Item, py::array::c_style | py::detail::npy_api::NPY_ARRAY_ALIGNED_>;
// It also takes other types of number, by a copy.
template <class Item>
using Converted =
    py::array_t<Item, py::array::c_style | py::array::forcecast | py::detail::npy_api::NPY_ARRAY_ALIGNED_>;

inline const ggml_type_info &info_of(ggml_type type) {
    const ggml_type_info *info = ggml_type_lookup(type);
    if (!info) throw std::invalid_argument("There is no tensor type " + std::to_string(type) + ".");
    return *info;
}

void bind_file(py::module_ &module);
void bind_backend(py::module_ &module);
void bind_graph(py::module_ &module);
void bind_program(py::module_ &module);
void bind_context(py::module_ &module);
void bind_sampling(py::module_ &module);
void bind_text(py::module_ &module);

}  // namespace llama_cpp

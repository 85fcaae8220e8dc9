// What the binding files share.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/gil.h"

namespace llama_cpp {

namespace py = pybind11;

void bind_file(py::module_ &module);
void bind_backend(py::module_ &module);
void bind_graph(py::module_ &module);
void bind_program(py::module_ &module);
void bind_context(py::module_ &module);
void bind_sampling(py::module_ &module);
void bind_text(py::module_ &module);

}  // namespace llama_cpp

#include <cstring>

#include "bindings/bindings.h"
#include "bindings/handles.h"

namespace llama_cpp {
namespace {

py::str to_str(ggml_string text) {
    PyObject *decoded =
        PyUnicode_DecodeUTF8(text.data, static_cast<Py_ssize_t>(text.size), "surrogateescape");
    if (!decoded) throw py::error_already_set();
    return py::reinterpret_steal<py::str>(decoded);
}

const ggml_gguf_key &key_at(const File &self, size_t index) {
    size_t count;
    const ggml_gguf_key *keys = ggml_gguf_keys(self.file.get(), &count);
    if (index >= count) throw std::invalid_argument("The file has no such key.");
    return keys[index];
}

py::object value_of(const ggml_gguf_key &key) {
    if (key.type == GGML_GGUF_STRING) {
        size_t offset = 0;
        if (!key.is_array) return to_str(ggml_gguf_next_string(&key, &offset));
        py::list items(key.count);
        for (size_t i = 0; i < key.count; i++) items[i] = to_str(ggml_gguf_next_string(&key, &offset));
        return items;
    }
    // By ggml_gguf_type.
    static const char *const dtypes[] = {"u1", "i1", "u2", "i2", "u4", "i4", "f4",
                                         "u1", "",   "",   "u8", "i8", "f8"};
    py::array copy(py::dtype(dtypes[key.type]), std::vector<size_t>{static_cast<size_t>(key.count)});
    std::memcpy(copy.mutable_data(), key.data, static_cast<size_t>(copy.nbytes()));
    const py::object numbers = key.type == GGML_GGUF_BOOL ? copy.attr("astype")("?") : py::object(copy);
    return key.is_array ? numbers : numbers.attr("item")();
}

py::list keys_of(const File &self) {
    size_t count;
    const ggml_gguf_key *keys = ggml_gguf_keys(self.file.get(), &count);
    py::list names;
    for (size_t i = 0; i < count; i++) names.append(to_str(keys[i].name));
    return names;
}

py::list tensors_of(const File &self) {
    size_t count;
    const ggml_gguf_tensor *tensors = ggml_gguf_tensors(self.file.get(), &count);
    py::list described;
    for (const ggml_gguf_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        py::list shape;
        for (int dim = tensor->n_dims - 1; dim >= 0; dim--) shape.append(tensor->ne[dim]);
        described.append(
            py::make_tuple(to_str(tensor->name), tensor->type, py::tuple(shape), tensor->n_bytes));
    }
    return described;
}

py::array tensor_bytes(const py::object &owner, size_t index) {
    const File &self = owner.cast<const File &>();
    size_t count;
    const ggml_gguf_tensor *tensors = ggml_gguf_tensors(self.file.get(), &count);
    if (index >= count) throw std::invalid_argument("The file has no such tensor.");
    py::array_t<uint8_t> view(static_cast<py::ssize_t>(tensors[index].n_bytes),
                              static_cast<const uint8_t *>(tensors[index].data), owner);
    view.attr("flags").attr("writeable") = false;
    return view;
}

std::pair<int32_t, uint64_t> tensor_place(const File &self, size_t index) {
    const ggml_gguf_place place = ggml_gguf_tensor_place(self.file.get(), index);
    if (place.part < 0) throw std::invalid_argument("The file has no such tensor.");
    return {place.part, place.offset};
}

py::list part_paths(const File &self) {
    py::list paths;
    for (int32_t part = 0; part < ggml_gguf_n_parts(self.file.get()); part++)
        paths.append(py::bytes(ggml_gguf_part_path(self.file.get(), part)));
    return paths;
}

std::pair<int32_t, int32_t> block_size(ggml_type type) {
    const ggml_type_info &info = info_of(type);
    return {info.block_weights, info.block_bytes};
}

std::shared_ptr<File> open_file(const std::string &path, bool use_mmap) {
    if (path.find('\0') != std::string::npos)
        throw std::invalid_argument("A path cannot hold a NUL character.");
    std::shared_ptr<File> file;
    interruptibly(1, [&](const ggml_control &control) {
        file = std::make_shared<File>(
            File{make_owned(ggml_gguf_close, ggml_gguf_open, path.c_str(), use_mmap, &control), use_mmap});
    });
    return file;
}

}  // namespace

void bind_file(py::module_ &module) {
    module.def("block_size", &block_size);
    py::class_<File, std::shared_ptr<File>>(module, "File")
        .def(py::init(&open_file), py::arg("path"), py::arg("use_mmap"))
        .def_property_readonly("version", [](const File &self) { return ggml_gguf_version(self.file.get()); })
        .def_property_readonly("n_parts", [](const File &self) { return ggml_gguf_n_parts(self.file.get()); })
        .def("keys", &keys_of)
        .def("value", [](const File &self, size_t index) { return value_of(key_at(self, index)); })
        .def("length",
             [](const File &self, size_t index) {
                 const ggml_gguf_key &key = key_at(self, index);
                 return key.is_array ? std::optional(key.count) : std::nullopt;
             })
        .def("value_type",
             [](const File &self, size_t index) {
                 const ggml_gguf_key &key = key_at(self, index);
                 return static_cast<int>(key.is_array ? GGML_GGUF_ARRAY : key.type);
             })
        .def("stored_items",
             [](const File &self, size_t index) {
                 const ggml_gguf_key &key = key_at(self, index);
                 return py::make_tuple(static_cast<int>(key.type),
                                       py::bytes(static_cast<const char *>(key.data), key.n_bytes));
             })
        .def("tensors", &tensors_of)
        .def("tensor_bytes", &tensor_bytes)
        .def("tensor_place", &tensor_place)
        .def("part_paths", &part_paths);
}

}  // namespace llama_cpp

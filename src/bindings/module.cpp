// The module itself: errors, formats and facts about the machine.
#include <cstring>
#include <optional>

#include "bindings/bindings.h"
#include "context.h"
#include "sampler.h"

namespace llama_cpp {
namespace {

const char *error_class(ggml_status status) {
    switch (status) {
        case GGML_ERROR_ARGUMENT: return "ArgumentError";
        case GGML_ERROR_NOT_FOUND: return "ModelNotFoundError";
        case GGML_ERROR_IO: return "FileAccessError";
        case GGML_ERROR_BAD_FILE: return "ModelFileError";
        case GGML_ERROR_UNSUPPORTED: return "UnsupportedError";
        case GGML_ERROR_MEMORY: return "OutOfMemoryError";
        default: return "EngineError";
    }
}

void raise(const char *name, const char *message) {
    // A message may quote any bytes of a file or a path.
    const py::object text = py::bytes(message).attr("decode")("utf-8", "backslashreplace");
    PyErr_SetObject(py::module_::import("llama_cpp.errors").attr(name).ptr(), text.ptr());
}

void translate(std::exception_ptr thrown) {
    try {
        std::rethrow_exception(thrown);
    } catch (const EngineFailure &failure) {
        raise(error_class(failure.status), failure.what());
    } catch (const ContextFull &failure) {
        raise("ContextFullError", failure.what());
    } catch (const DeadEnd &failure) {
        raise("GrammarError", failure.what());
    } catch (const std::invalid_argument &failure) {
        raise("ArgumentError", failure.what());
    } catch (const std::bad_alloc &) {
        raise("OutOfMemoryError", "The system is out of memory.");
    }
}

// The shape of `array`, with each `from` items of its rows turned into `to`.
std::vector<py::ssize_t> recoded_shape(const py::array &array, py::ssize_t from, py::ssize_t to) {
    std::vector<py::ssize_t> shape(array.shape(), array.shape() + array.ndim());
    if (shape.empty() || shape.back() % from)
        throw std::invalid_argument("The rows are not whole blocks of " + std::to_string(from) + ".");
    shape.back() = shape.back() / from * to;
    return shape;
}

Dense<uint8_t> quantize(const Dense<float> &values, ggml_type type,
                        const std::optional<Dense<float>> &importance, bool always_search) {
    Dense<uint8_t> blocks(recoded_shape(values, info_of(type).block_weights, info_of(type).block_bytes));
    const py::ssize_t n_cols = values.shape(values.ndim() - 1), n_rows = n_cols ? values.size() / n_cols : 0;
    if (importance && (importance->ndim() != 1 || importance->size() != n_cols))
        throw std::invalid_argument("The importance must be one value for each of " + std::to_string(n_cols) +
                                    " columns.");
    const float *by_column = importance ? importance->data() : nullptr;
    void *out = blocks.mutable_data();
    without_gil([&] {
        check(by_column || always_search
                  ? ggml_quantize_rows(type, values.data(), out, n_rows, n_cols, by_column)
                  : ggml_quantize(type, values.data(), out, values.size()));
    });
    return blocks;
}

Dense<float> dequantize(const Dense<uint8_t> &blocks, ggml_type type) {
    Dense<float> values(recoded_shape(blocks, info_of(type).block_bytes, info_of(type).block_weights));
    if (reinterpret_cast<uintptr_t>(blocks.data()) % 2)
        throw std::invalid_argument("Blocks must start at an even address.");
    float *out = values.mutable_data();
    without_gil([&] { check(ggml_dequantize(type, blocks.data(), out, values.size())); });
    return values;
}

std::vector<std::string> supported_isas() {
    std::vector<std::string> names;
    while (const char *name = ggml_cpu_isa(static_cast<int32_t>(names.size()))) names.emplace_back(name);
    return names;
}

std::vector<ggml_type> supported_types() {
    std::vector<ggml_type> types;
    for (ggml_type type = 0; type < GGML_TYPE_COUNT; type++)
        if (ggml_type_has_decoder(type)) types.push_back(type);
    return types;
}

}  // namespace
}  // namespace llama_cpp

PYBIND11_MODULE(_native, module) {
    using namespace llama_cpp;
    py::register_local_exception_translator(translate);
    follow_main_thread();

    module.attr("GGML_VERSION") = ggml_version();
    module.attr("MAX_RUN_TOKENS") = GGML_MAX_RUN_TOKENS;
    module.attr("MAX_THREADS") = GGML_MAX_THREADS;
    module.def("supported_isas", &supported_isas);
    module.def("default_thread_count", &ggml_default_thread_count);
    module.def("memory_limit", &ggml_memory_limit);
    module.def("cpu_name", &ggml_cpu_name);

    module.def("supported_types", &supported_types);
    module.def("type_name", [](ggml_type type) { return info_of(type).name; });
    module.def("row_bytes", [](ggml_type type, int32_t n_values) {
        return int64_t{n_values} / info_of(type).block_weights * info_of(type).block_bytes;
    });
    module.def("quantize", &quantize, py::arg("values"), py::arg("type"), py::arg("importance") = py::none(),
               py::kw_only(), py::arg("always_search") = false);
    module.def("dequantize", &dequantize);

    bind_file(module);
    bind_backend(module);
    bind_graph(module);
    bind_program(module);
    bind_context(module);
    bind_sampling(module);
    bind_text(module);
}

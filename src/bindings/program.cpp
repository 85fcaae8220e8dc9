// A graph of fixed shapes, planned for one output and run on arrays.
#include "bindings/bindings.h"
#include "bindings/handles.h"

namespace llama_cpp {
namespace {

class Program {
public:
    Program(const Graph &graph, ggml_id output, const Backends &backends, int32_t n_threads)
        : weights_(graph.weights),
          backends_(backends),
          input_bytes_(graph.input_bytes),
          n_threads_(n_threads) {
        ggml_shape shape;
        ggml_type type;
        check(ggml_graph_shape(graph.graph.get(), output, &shape));
        check(ggml_graph_type(graph.graph.get(), output, &type));
        shape_.assign(std::make_reverse_iterator(shape.ne + shape.n_dims),
                      std::make_reverse_iterator(shape.ne + 0));
        if (shape_[0] == GGML_TOKENS)
            throw std::invalid_argument("Only a model can run a graph that has tokens.");
        dtype_ = type == GGML_TYPE_I32 ? "int32" : type == GGML_TYPE_F16 ? "float16" : "float32";
        const std::vector<ggml_backend *> handles = handles_of(backends);
        const ggml_plan_options options{
            handles.data(), static_cast<int32_t>(handles.size()), 1, n_threads, cache_.get(), false};
        plan_ = make_owned(ggml_plan_free, ggml_plan_new, graph.graph.get(), output, &options);
    }

    // Bytes objects, since no other thread can change an index in one after the engine has checked it.
    py::array run(const std::vector<std::optional<py::bytes>> &inputs) {
        std::vector<const void *> data(input_bytes_.size());
        for (size_t i = 0; i < data.size() && i < inputs.size(); i++) {
            if (!inputs[i]) continue;
            const std::string_view bytes = *inputs[i];
            if (bytes.size() != input_bytes_[i]) throw std::invalid_argument("An input has the wrong size.");
            data[i] = bytes.data();
        }
        py::array result(py::dtype(dtype_), shape_);
        if (is_busy_) throw EngineFailure(GGML_ERROR_INTERNAL, "The graph is in the middle of another run.");
        is_busy_ = true;
        const Owned<bool> busy{&is_busy_, [](bool *flag) { *flag = false; }};
        ggml_run run{};
        run.n_tokens = 1;
        run.inputs = data.data();
        run.result = result.mutable_data();
        interruptibly(n_threads_, [&](const ggml_control &control) {
            run.control = control;
            check(ggml_plan_run(plan_.get(), &run));
        });
        return result;
    }

private:
    const std::vector<std::shared_ptr<Weight>> weights_;
    const Backends backends_;
    const std::vector<size_t> input_bytes_;
    const int32_t n_threads_;
    std::vector<py::ssize_t> shape_;
    const char *dtype_;
    const Owned<ggml_cache> cache_ =
        make_owned(ggml_cache_free, ggml_cache_new, GGML_TYPE_F16, GGML_TYPE_F16);
    Owned<ggml_plan> plan_{nullptr, ggml_plan_free};
    bool is_busy_ = false;  // guarded by the GIL
};

}  // namespace

void bind_program(py::module_ &module) {
    py::class_<Program>(module, "Program")
        .def(py::init<const Graph &, ggml_id, const Backends &, int32_t>(), py::arg("graph"),
             py::arg("output"), py::arg("backends"), py::arg("n_threads"))
        .def("run", &Program::run);
}

}  // namespace llama_cpp

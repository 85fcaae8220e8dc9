#include "context.h"

#include "bindings/bindings.h"
#include "bindings/handles.h"

namespace llama_cpp {
namespace {

template <class Item>
using Array = py::array_t<Item, py::array::c_style>;

template <class Item>
std::vector<Item> to_vector(const Array<Item> &array) {
    return std::vector<Item>(array.data(), array.data() + array.size());
}

class BoundContext {
public:
    BoundContext(const Graph &graph, ggml_id output, const std::vector<std::shared_ptr<Backend>> &backends,
                 int32_t n_ubatch, int32_t n_threads, int32_t n_threads_batch, ggml_type type_k,
                 ggml_type type_v)
        : weights_(graph.weights),
          backends_(backends),
          context_(graph.graph.get(), output,
                   {handles(backends), n_ubatch, n_threads, n_threads_batch, type_k, type_v}) {}

    // The package's own locks keep calls apart. This catches what they cannot: a signal handler that calls
    // in during a decode, and a fork in the middle of one.
    Context &idle() {
        if (is_busy_)
            throw EngineFailure(GGML_ERROR_INTERNAL, "The context is in the middle of another call.");
        return context_;
    }

    KvCache &cache() { return idle().cache(); }

    Array<float> decode(const Array<int32_t> &tokens, const Array<int32_t> &positions,
                        const Array<int32_t> &seq_counts, const Array<int32_t> &seq_ids,
                        const Array<bool> &wanted, bool rewind) {
        const Batch batch(to_vector(tokens), to_vector(positions), to_vector(seq_counts), to_vector(seq_ids),
                          to_vector(wanted));
        Array<float> logits({batch.n_wanted(), context_.output_width()});
        float *result = logits.mutable_data();
        Context &context = idle();
        is_busy_ = true;
        const Owned<bool> reset(&is_busy_, [](bool *flag) { *flag = false; });
        interruptibly(1,
                      [&](const ggml_control &control) { context.decode(batch, rewind, result, control); });
        return logits;
    }

    void start_profile() { profile_ = idle().start_profile(); }

    py::tuple profile() {
        idle();
        if (!profile_) throw std::invalid_argument("No profile was started.");
        py::list phases;
        for (size_t i = 0; i < profile_->n_phases; i++)
            phases.append(py::make_tuple(profile_->phases[i].name, profile_->phases[i].seconds));
        return py::make_tuple(
            py::make_tuple(profile_->bytes_read, profile_->int8_multiplies, profile_->float_multiplies),
            phases);
    }

private:
    static std::vector<ggml_backend *> handles(const std::vector<std::shared_ptr<Backend>> &backends) {
        std::vector<ggml_backend *> found;
        for (const auto &backend : backends) {
            if (!backend) throw std::invalid_argument("A back end cannot be None.");
            found.push_back(backend->backend.get());
        }
        return found;
    }

    const std::vector<std::shared_ptr<Weight>> weights_;
    const std::vector<std::shared_ptr<Backend>> backends_;
    Context context_;
    const ggml_profile *profile_ = nullptr;
    bool is_busy_ = false;  // guarded by the GIL
};

}  // namespace

void bind_context(py::module_ &module) {
    using Self = BoundContext;
    using py::literals::operator""_a;
    py::class_<Self>(module, "Context")
        .def(py::init<const Graph &, ggml_id, const std::vector<std::shared_ptr<Backend>> &, int32_t, int32_t,
                      int32_t, ggml_type, ggml_type>(),
             "graph"_a, "output"_a, "backends"_a, py::kw_only(), "n_ubatch"_a, "n_threads"_a,
             "n_threads_batch"_a, "type_k"_a, "type_v"_a)
        .def_property_readonly("bytes_per_token", [](Self &self) { return self.cache().bytes_per_token(); })
        .def_property_readonly("token_count", [](Self &self) { return self.cache().token_count(); })
        .def_property_readonly("page_count", [](Self &self) { return self.cache().page_count(); })
        .def(
            "set_limits",
            [](Self &self, size_t n_ctx, size_t n_per_sequence, size_t n_bytes) {
                self.idle().set_limits(n_ctx, n_per_sequence, n_bytes);
            },
            "n_ctx"_a, "n_per_sequence"_a, "n_bytes"_a)
        .def("decode", &Self::decode, "tokens"_a, "positions"_a, "seq_counts"_a, "seq_ids"_a, "wanted"_a,
             "rewind"_a = false)
        .def("start_profile", &Self::start_profile)
        .def("profile", &Self::profile)
        .def("clear", [](Self &self) { self.cache().remove(-1, -1, -1); })
        .def("seq_rm",
             [](Self &self, int32_t id, int32_t p0, int32_t p1) { self.cache().remove(id, p0, p1); })
        .def("seq_share", [](Self &self, int32_t source, int32_t target,
                             size_t n_rows) { self.idle().share(source, target, n_rows); })
        .def("seq_length", [](Self &self, int32_t id) { return self.cache().sequence(id).rows.size(); })
        .def("seq_pos_max", [](Self &self, int32_t id) {
            const std::vector<KvCache::Row> &rows = self.cache().sequence(id).rows;
            return rows.empty() ? -1 : rows.back().position;
        });
}

}  // namespace llama_cpp

#include "context.h"

#include "bindings/bindings.h"
#include "bindings/handles.h"

namespace llama_cpp {
namespace {

template <class Item>
std::vector<Item> to_vector(const Dense<Item> &array) {
    return std::vector<Item>(array.data(), array.data() + array.size());
}

class BoundContext {
public:
    BoundContext(const Graph &graph, ggml_id output, const Backends &backends, int32_t n_ubatch,
                 int32_t n_threads, int32_t n_threads_batch, ggml_type type_k, ggml_type type_v,
                 bool attends_on_last)
        : weights_(graph.weights),
          backends_(backends),
          context_(pass_of(graph, output), {handles_of(backends), n_ubatch, n_threads, n_threads_batch,
                                            type_k, type_v, attends_on_last}) {}

    // The package's own locks keep calls apart. This catches what they cannot: a signal handler that calls
    // in during a decode, and a fork in the middle of one.
    Context &idle() {
        if (is_busy_)
            throw EngineFailure(GGML_ERROR_INTERNAL, "The context is in the middle of another call.");
        return context_;
    }

    KvCache &cache() { return idle().cache(); }

    void plan_again(const Graph &graph, ggml_id output) {
        std::vector<std::shared_ptr<Weight>> weights = graph.weights;
        idle().plan_again(pass_of(graph, output));
        weights_.swap(weights);
        profile_ = nullptr;
    }

    Dense<float> decode(const py::array &inputs, const Dense<int32_t> &positions,
                        const Dense<int32_t> &seq_counts, const Dense<int32_t> &seq_ids,
                        const Dense<bool> &wanted, bool rewind, const std::vector<uint8_t> &kept) {
        const bool has_ids = inputs.ndim() == 1;
        Batch batch(has_ids ? to_vector(Dense<int32_t>(inputs)) : std::vector<int32_t>(),
                    has_ids ? std::vector<float>() : to_vector(Dense<float>(inputs)), to_vector(positions),
                    to_vector(seq_counts), to_vector(seq_ids), to_vector(wanted));
        if (!kept.empty() && kept.size() != batch.size())
            throw std::invalid_argument("`kept` is for each token.");
        for (const uint8_t each : kept) batch.kept.push_back(static_cast<Keep>(each));
        const Owned<bool> busy = occupy();
        Dense<float> rows({batch.n_wanted(), context_.output_width()});
        float *result = rows.mutable_data();
        interruptibly(1,
                      [&](const ggml_control &control) { context_.decode(batch, rewind, result, control); });
        return rows;
    }

    void catch_up(int32_t id) {
        const Owned<bool> busy = occupy();
        interruptibly(1, [&](const ggml_control &control) { context_.catch_up(id, control); });
    }

    // For edits that may copy many rows.
    template <class Edit>
    void edit(const Edit &call) {
        const Owned<bool> busy = occupy();
        without_gil([&] { call(context_); });
    }

    template <auto First, auto Second>
    py::tuple columns(int32_t id) {
        const std::vector<KvCache::Row> held = cache().sequence(id).rows;
        Dense<int32_t> first(static_cast<py::ssize_t>(held.size())), second(first.size());
        for (size_t i = 0; i < held.size(); i++) {
            first.mutable_data()[i] = held[i].*First;
            second.mutable_data()[i] = static_cast<int32_t>(held[i].*Second);
        }
        return py::make_tuple(first, second);
    }

    Dense<uint8_t> read_rows(int32_t id, uint32_t first, uint32_t n) {
        const Owned<bool> busy = occupy();
        const KvCache &cache = context_.cache();
        if (uint64_t{first} + n > cache.sequence(id).rows.size())
            throw std::invalid_argument("The sequence has no such rows.");
        Dense<uint8_t> bytes({size_t{n}, cache.bytes_per_token()});
        uint8_t *out = bytes.mutable_data();
        without_gil([&] {
            for (size_t i = 0; i < n; i++) cache.read_row(id, first + i, out + i * cache.bytes_per_token());
        });
        return bytes;
    }

    void restore_rows(int32_t id, const Dense<int32_t> &positions, const Dense<uint8_t> &bytes,
                      const std::vector<Groups> &lost) {
        const std::vector<int32_t> copied = to_vector(positions);
        if (static_cast<size_t>(bytes.size()) != copied.size() * cache().bytes_per_token())
            throw std::invalid_argument("The bytes are not one row for each position.");
        edit([&](Context &context) { context.restore(id, copied, lost, bytes.data()); });
    }

    std::vector<std::pair<size_t, bool>> seq_states(int32_t id) {
        std::vector<std::pair<size_t, bool>> states;
        for (const KvCache::State &state : cache().sequence(id).states)
            states.emplace_back(state.n_rows, state.is_checkpoint);
        return states;
    }

    Dense<uint8_t> read_state(int32_t id, size_t n_rows) {
        Dense<uint8_t> bytes(static_cast<py::ssize_t>(cache().state_bytes()));
        uint8_t *out = bytes.mutable_data();
        edit([&](Context &context) { context.cache().read_state(id, n_rows, out); });
        return bytes;
    }

    void restore_state(int32_t id, size_t n_rows, bool is_checkpoint, const Dense<uint8_t> &bytes) {
        if (static_cast<size_t>(bytes.size()) != cache().state_bytes())
            throw std::invalid_argument("The bytes are not one state.");
        edit([&](Context &context) { context.cache().write_state(id, n_rows, is_checkpoint, bytes.data()); });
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
    static Context::Pass pass_of(const Graph &graph, ggml_id output) {
        return {graph.graph.get(), output, graph.embedding_width, graph.sees_ahead};
    }

    // Busy until the result goes.
    Owned<bool> occupy() {
        idle();
        is_busy_ = true;
        return {&is_busy_, [](bool *flag) { *flag = false; }};
    }

    std::vector<std::shared_ptr<Weight>> weights_;
    const Backends backends_;
    Context context_;
    const ggml_profile *profile_ = nullptr;
    bool is_busy_ = false;  // guarded by the GIL
};

}  // namespace

void bind_context(py::module_ &module) {
    using Self = BoundContext;
    using py::literals::operator""_a;
    py::class_<Self>(module, "Context")
        .def(py::init<const Graph &, ggml_id, const Backends &, int32_t, int32_t, int32_t, ggml_type,
                      ggml_type, bool>(),
             "graph"_a, "output"_a, "backends"_a, py::kw_only(), "n_ubatch"_a, "n_threads"_a,
             "n_threads_batch"_a, "type_k"_a, "type_v"_a, "attends_on_last"_a = false)
        .def_property_readonly("bytes_per_token", [](Self &self) { return self.cache().bytes_per_token(); })
        .def_property_readonly("token_count", [](Self &self) { return self.cache().token_count(); })
        .def_property_readonly("page_count", [](Self &self) { return self.cache().page_count(); })
        .def(
            "set_limits",
            [](Self &self, size_t n_ctx, size_t n_per_sequence, size_t n_bytes) {
                self.cache().set_limits({n_ctx, n_per_sequence, n_bytes});
            },
            "n_ctx"_a, "n_per_sequence"_a, "n_bytes"_a)
        .def_property_readonly("output_width", [](Self &self) { return self.idle().output_width(); })
        .def("plan_again", &Self::plan_again)
        .def("decode", &Self::decode, "inputs"_a, "positions"_a, "seq_counts"_a, "seq_ids"_a, "wanted"_a,
             "rewind"_a = false, "kept"_a = std::vector<uint8_t>())
        .def("start_profile", &Self::start_profile)
        .def("profile", &Self::profile)
        .def("clear", [](Self &self) { self.cache().remove(-1, -1, -1); })
        .def("seq_rm",
             [](Self &self, int32_t id, int32_t p0, int32_t p1) { self.cache().remove(id, p0, p1); })
        .def(
            "seq_share",
            [](Self &self, int32_t source, int32_t target, size_t n_rows, size_t first_row, size_t n_kept) {
                self.idle().share(source, first_row, n_rows, target, n_kept);
            },
            "source"_a, "target"_a, "n_rows"_a, "first_row"_a = 0, "n_kept"_a = 0)
        .def("seq_cp",
             [](Self &self, int32_t source, int32_t target, int32_t p0, int32_t p1) {
                 check_sequence_id(target);
                 self.edit([&](Context &context) { context.cache().copy(source, target, p0, p1); });
             })
        .def("seq_move",
             [](Self &self, int32_t id, int32_t p0, int32_t p1, int32_t divisor, int32_t delta) {
                 check_sequence_id(id);
                 if (divisor < 1) throw std::invalid_argument("The divisor must be positive.");
                 self.edit([&](Context &context) { context.cache().move(id, p0, p1, divisor, delta); });
             })
        .def("seq_ids", [](Self &self) { return self.cache().ids(); })
        .def("seq_rows", &Self::columns<&KvCache::Row::position, &KvCache::Row::cell>)
        .def("seq_marks", &Self::columns<&KvCache::Row::token, &KvCache::Row::lost>)
        .def("set_tokens", [](Self &self, int32_t id,
                              const std::vector<int32_t> &tokens) { self.cache().set_tokens(id, tokens); })
        .def_property_readonly("has_windows", [](Self &self) { return self.cache().windowed_groups() != 0; })
        .def_property_readonly("state_bytes", [](Self &self) { return self.cache().state_bytes(); })
        .def_property_readonly("state_count", [](Self &self) { return self.cache().state_count(); })
        .def("resumable",
             [](Self &self, int32_t id, size_t n_rows) { return self.cache().resumable(id, n_rows); })
        .def("state_id",
             [](Self &self, int32_t id, size_t n_rows) { return self.cache().state_at(id, n_rows); })
        .def("copy_state",
             [](Self &self, int32_t source, size_t source_rows, int32_t id, size_t n_rows,
                bool is_checkpoint) {
                 self.cache().copy_state(source, source_rows, id, n_rows, is_checkpoint);
             })
        .def("catch_up", &Self::catch_up)
        .def("seq_states", &Self::seq_states)
        .def("read_state", &Self::read_state)
        .def("restore_state", &Self::restore_state)
        .def("read_rows", &Self::read_rows)
        .def("restore_rows", &Self::restore_rows, "seq_id"_a, "positions"_a, "rows"_a,
             "lost"_a = std::vector<Groups>())
        .def("seq_length", [](Self &self, int32_t id) { return self.cache().sequence(id).rows.size(); })
        .def("seq_pos_max", [](Self &self, int32_t id) {
            const std::vector<KvCache::Row> &rows = self.cache().sequence(id).rows;
            return rows.empty() ? -1 : rows.back().position;
        });
}

}  // namespace llama_cpp

// No call that changes an object lets go of the GIL, so each is atomic. A step is also over sooner than
// another thread would hand the GIL back.
#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "bindings/bindings.h"
#include "sampler.h"

namespace llama_cpp {
namespace {

using Logits = Converted<float>;
using Words = Converted<uint32_t>;

size_t vocabulary_size(const Logits &logits) {
    if (logits.ndim() != 1 || logits.size() > std::numeric_limits<int32_t>::max()) {
        throw std::invalid_argument("The logits must be one row, with a value for each token.");
    }
    return static_cast<size_t>(logits.size());
}

Mask mask_of(const Words &words) { return {words.data(), static_cast<size_t>(words.size())}; }

template <class Item>
py::array_t<Item> column(const Candidates &candidates, Item Candidate::*member) {
    // Making the array may run Python code, and so let another thread at the candidates.
    std::vector<Item> values;
    values.reserve(candidates.items.size());
    for (const Candidate &item : candidates.items) values.push_back(item.*member);
    return py::array_t<Item>(static_cast<py::ssize_t>(values.size()), values.data());
}

// The chain

Sampler make_sampler(float temperature, int64_t top_k, double top_p, double min_p, float repeat_penalty,
                     float frequency_penalty, float presence_penalty, uint64_t seed, double tfs_z,
                     double typical_p, float dynatemp_range, float dynatemp_exponent, int mirostat_mode,
                     double mirostat_tau, double mirostat_eta,
                     const std::vector<std::pair<int32_t, float>> &logit_bias) {
    const Penalties penalties{repeat_penalty, frequency_penalty, presence_penalty};
    return Sampler({temperature, top_k, top_p, min_p, penalties, seed, tfs_z, typical_p, dynatemp_range,
                    dynatemp_exponent, mirostat_mode, mirostat_tau, mirostat_eta, logit_bias});
}

Sampler::Step step_of(const Logits &logits, const std::vector<int32_t> &recent, uint64_t index,
                      const std::optional<Words> &allowed) {
    return {logits.data(), vocabulary_size(logits), recent, index,
            allowed ? std::optional(mask_of(*allowed)) : std::nullopt};
}

int32_t sample(Sampler &sampler, const Logits &logits, const std::vector<int32_t> &recent, uint64_t index,
               const std::optional<Words> &allowed) {
    return sampler.sample(step_of(logits, recent, index, allowed));
}

py::tuple distribution(const Sampler &sampler, const Logits &logits, const std::vector<int32_t> &recent,
                       uint64_t index, const std::optional<Words> &allowed) {
    const Candidates candidates = sampler.distribution(step_of(logits, recent, index, allowed));
    return py::make_tuple(column(candidates, &Candidate::id), column(candidates, &Candidate::p));
}

// Whole rows

float logit_of(const float *logits, size_t n_vocab, int32_t token) {
    check_token("The token ", token, n_vocab);
    return logits[token];
}

auto token_logprobs(const Logits &logits, int32_t token, size_t k) {
    const size_t n_vocab = vocabulary_size(logits);
    const LogSoftmax logprob(logits.data(), n_vocab);
    std::vector<std::pair<int32_t, double>> top;
    if (Candidates best = best_of(logits.data(), n_vocab, k); k > 0 && !best.items.empty()) {
        keep_top_k(best, k);
        for (const Candidate &item : best.items) top.emplace_back(item.id, logprob(item.logit));
    }
    return std::pair(logprob(logit_of(logits.data(), n_vocab, token)), top);
}

py::array_t<double> log_softmax_at(const Logits &rows, const Converted<int32_t> &tokens) {
    if (rows.ndim() != 2 || rows.shape(0) != tokens.size())
        throw std::invalid_argument("There must be one row of logits for each token.");
    const auto n_rows = static_cast<size_t>(rows.shape(0)), n_vocab = static_cast<size_t>(rows.shape(1));
    py::array_t<double> logprobs(tokens.size());
    double *out = logprobs.mutable_data();
    const float *row = rows.data();
    const int32_t *ids = tokens.data();
    without_gil([&] {
        for (size_t i = 0; i < n_rows; i++, row += n_vocab)
            out[i] = LogSoftmax(row, n_vocab)(logit_of(row, n_vocab, ids[i]));
    });
    return logprobs;
}

Logits guided_logits(const Logits &logits, const Logits &guidance, double scale) {
    const size_t n_vocab = vocabulary_size(logits);
    if (vocabulary_size(guidance) != n_vocab) {
        throw std::invalid_argument("logits has " + std::to_string(n_vocab) +
                                    " values, but logits_guidance has " + std::to_string(guidance.size()) +
                                    ".");
    }
    Logits guided(logits.size());
    apply_guidance(logits.data(), guidance.data(), n_vocab, scale, guided.mutable_data());
    return guided;
}

// Single steps

Candidates from_logits(const Logits &logits) {
    Candidates candidates;
    candidates.items.resize(vocabulary_size(logits));
    const float *logit = logits.data();
    int32_t id = 0;
    for (Candidate &item : candidates.items) {
        item.id = id++;
        item.logit = *logit++;
        if (std::isnan(item.logit)) refuse_nan(item.id);
    }
    return candidates;
}

Candidates from_columns(const Converted<int32_t> &ids, const Logits &logits, const Logits &probs,
                        bool sorted) {
    if (ids.size() != logits.size() || probs.size() != logits.size())
        throw std::invalid_argument("Each candidate needs an id, a logit and a probability.");
    Candidates candidates{std::vector<Candidate>(vocabulary_size(logits)), sorted};
    for (size_t i = 0; i < candidates.items.size(); i++) {
        const Candidate &item = candidates.items[i] = {ids.data()[i], logits.data()[i], probs.data()[i]};
        if (std::isnan(item.logit)) refuse_nan(item.id);
    }
    return candidates;
}

// A step for Python, whose candidates may not be fit for one.
template <class Result, class... Arguments>
auto checked(Result (*step)(Candidates &, Arguments...)) {
    return [step](Candidates &candidates, Arguments... arguments) {
        const auto &items = candidates.items;
        if (items.empty()) throw std::invalid_argument("No token can be chosen: there are no candidates.");
        if (std::none_of(items.begin(), items.end(),
                         [](const Candidate &item) { return item.logit > kNever; }))
            throw std::invalid_argument("No token can be chosen: every candidate's logit is minus infinity.");
        return step(candidates, std::move(arguments)...);
    };
}

void penalize(Candidates &candidates, std::vector<int32_t> recent, float repeat, float frequency,
              float presence) {
    apply_penalties(candidates, std::move(recent), {repeat, frequency, presence});
}

void sorted_softmax(Candidates &candidates) {
    keep_top_k(candidates, candidates.items.size());
    softmax(candidates);
}

int32_t greedy_token(Candidates &candidates) { return greedy(candidates).id; }

const Candidate &drawn(Candidates &candidates, double u) {
    softmax(candidates);
    return draw(candidates, u);
}

int32_t random_token(Candidates &candidates, double u) { return drawn(candidates, u).id; }

std::pair<int32_t, double> mirostat(Candidates &candidates, double u, double tau, double eta, double mu,
                                    size_t m, size_t n_vocab) {
    keep_mirostat(candidates, mu, m, n_vocab);
    const Candidate &item = drawn(candidates, u);
    return {item.id, next_mu(mu, item, tau, eta)};
}

std::pair<int32_t, double> mirostat_v2(Candidates &candidates, double u, double tau, double eta, double mu) {
    keep_mirostat_v2(candidates, mu);
    const Candidate &item = drawn(candidates, u);
    return {item.id, next_mu(mu, item, tau, eta)};
}

}  // namespace

void bind_sampling(py::module_ &module) {
    const Sampler::Settings neutral;
    py::class_<Sampler>(module, "Sampler")
        .def(py::init(&make_sampler), py::kw_only(), py::arg("temperature"), py::arg("top_k"),
             py::arg("top_p"), py::arg("min_p"), py::arg("repeat_penalty"), py::arg("frequency_penalty"),
             py::arg("presence_penalty"), py::arg("seed"), py::arg("tfs_z") = neutral.tfs_z,
             py::arg("typical_p") = neutral.typical_p, py::arg("dynatemp_range") = neutral.dynatemp_range,
             py::arg("dynatemp_exponent") = neutral.dynatemp_exponent,
             py::arg("mirostat_mode") = neutral.mirostat_mode, py::arg("mirostat_tau") = neutral.mirostat_tau,
             py::arg("mirostat_eta") = neutral.mirostat_eta, py::arg("logit_bias") = neutral.logit_bias)
        .def("sample", &sample, py::arg("logits"), py::arg("recent"), py::arg("index"),
             py::arg("allowed") = py::none())
        .def("distribution", &distribution, py::arg("logits"), py::arg("recent"), py::arg("index") = 0,
             py::arg("allowed") = py::none());

    module.def("uniform", &uniform);
    module.def("token_logprobs", &token_logprobs);
    module.def("log_softmax_at", &log_softmax_at);
    module.def("guided_logits", &guided_logits);

    py::class_<Candidates>(module, "Candidates")
        .def(py::init(&from_logits))
        .def(py::init(&from_columns))
        .def("__len__", [](const Candidates &candidates) { return candidates.items.size(); })
        .def_readonly("sorted", &Candidates::sorted)
        .def("ids", [](const Candidates &candidates) { return column(candidates, &Candidate::id); })
        .def("logits", [](const Candidates &candidates) { return column(candidates, &Candidate::logit); })
        .def("probs", [](const Candidates &candidates) { return column(candidates, &Candidate::p); })
        .def("mask",
             [](Candidates &candidates, const Words &allowed) { apply_mask(candidates, mask_of(allowed)); })
        .def("penalize", checked(penalize))
        .def("softmax", checked(sorted_softmax))
        .def("top_k", checked(keep_top_k))
        .def("top_p", checked(keep_top_p))
        .def("min_p", checked(keep_min_p))
        .def("tail_free", checked(keep_tail_free))
        .def("typical", checked(keep_typical))
        .def("temperature", checked(apply_temperature))
        .def("dynamic_temperature", checked(apply_dynamic_temperature))
        .def("greedy", checked(greedy_token))
        .def("draw", checked(random_token))
        .def("mirostat", checked(mirostat))
        .def("mirostat_v2", checked(mirostat_v2));
}

}  // namespace llama_cpp

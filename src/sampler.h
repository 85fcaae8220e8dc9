// Choosing the next token: small steps over an array of candidates, and the chain that generation uses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

namespace llama_cpp {

constexpr float kNever = -std::numeric_limits<float>::infinity();

struct Candidate {
    int32_t id;
    float logit;
    float p;  // valid after softmax
};

// Every step needs at least one item and no NaN, and leaves them so. Among equal logits the lower id is
// better.
struct Candidates {
    std::vector<Candidate> items;
    bool sorted = false;  // best first
};

struct Penalties {
    float repeat = 1;     // divides a positive logit and multiplies a negative one
    float frequency = 0;  // subtracted for each occurrence
    float presence = 0;   // subtracted once

    bool any() const { return repeat != 1 || frequency != 0 || presence != 0; }
};

// The tokens that a grammar allows: bit t % 32 of word t / 32. Those past its end are forbidden.
struct Mask {
    const uint32_t *words;
    size_t n_words;

    uint32_t word(size_t index) const { return index < n_words ? words[index] : 0; }
    bool allows(size_t token) const { return word(token / 32) >> token % 32 & 1; }
};

// A mask has forbidden every token that was still possible.
struct DeadEnd : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// Both throw std::invalid_argument. `role` opens the message.
void check_token(const char *role, int32_t id, size_t n_vocab);
[[noreturn]] void refuse_nan(int32_t id);

// The k best logits above `floor`, unsorted, in one pass. There may be none.
// Throws std::invalid_argument on a NaN.
Candidates best_of(const float *logits, size_t n_vocab, size_t k, float floor = kNever);

// Turns the logits of one row into the logarithms of their probabilities.
class LogSoftmax {
public:
    LogSoftmax(const float *logits, size_t n_vocab);
    double operator()(float logit) const;

private:
    float best_;
    double log_sum_;
};

// Classifier-free guidance: moves the log-probabilities away from those of `guidance`.
void apply_guidance(const float *logits, const float *guidance, size_t n_vocab, double scale, float *out);

void apply_penalties(Candidates &candidates, std::vector<int32_t> recent, const Penalties &penalties);
void apply_mask(Candidates &candidates, const Mask &allowed);
void keep_top_k(Candidates &candidates, size_t k);
// Keeps the fewest best candidates whose probabilities reach p.
void keep_top_p(Candidates &candidates, double p, size_t min_keep = 1);
// Keeps the candidates that are at least p times as likely as the best.
void keep_min_p(Candidates &candidates, double p, size_t min_keep = 1);
// Cuts where the sorted probabilities have done the share z of their bending.
void keep_tail_free(Candidates &candidates, double z, size_t min_keep = 1);
// Keeps the candidates whose surprise is nearest to the entropy, until their probabilities pass p.
void keep_typical(Candidates &candidates, double p, size_t min_keep = 1);
// A temperature of 0 keeps the best candidate alone.
void apply_temperature(Candidates &candidates, float temperature);
// The temperature runs from `least`, where one candidate is certain, to `most`, where all are alike.
void apply_dynamic_temperature(Candidates &candidates, double least, double most, double exponent);
void softmax(Candidates &candidates);

// Mirostat's two ways to cut, for a bound of mu bits on the surprise. The first fits Zipf's law to the m
// best candidates; the second keeps those within the bound.
void keep_mirostat(Candidates &candidates, double mu, size_t m, size_t n_vocab);
void keep_mirostat_v2(Candidates &candidates, double mu);
// The bound for the next token, which steers the surprise towards tau.
double next_mu(double mu, const Candidate &drawn, double tau, double eta);

const Candidate &greedy(const Candidates &candidates);

// Number `index` of the stream `seed`, in [0, 1). It has no state, so a draw can be repeated or skipped.
double uniform(uint64_t seed, uint64_t index);
// The candidate at which the running sum of probabilities passes u.
const Candidate &draw(const Candidates &candidates, double u);

class Sampler {
public:
    struct Settings {
        float temperature = 1;
        int64_t top_k = 0;  // 0 or less keeps all
        double top_p = 1;
        double min_p = 0;
        Penalties penalties;
        uint64_t seed = 0;
        double tfs_z = 1;
        double typical_p = 1;
        float dynatemp_range = 0;
        float dynatemp_exponent = 1;
        int mirostat_mode = 0;  // 1 and 2 take the place of every other cut
        double mirostat_tau = 5;
        double mirostat_eta = 0.1;
        std::vector<std::pair<int32_t, float>> logit_bias;
    };

    explicit Sampler(const Settings &settings);

    struct Step {
        const float *logits;
        size_t n_vocab;
        const std::vector<int32_t> &recent;
        uint64_t index;  // of the token in its text
        std::optional<Mask> allowed;
    };

    Candidates distribution(const Step &step) const;
    // A step may be taken again: it then replaces itself and all later ones.
    int32_t sample(const Step &step);

private:
    std::vector<float> restricted(const Step &step) const;
    Candidates penalized(const float *logits, const Step &step, size_t k, float floor = kNever) const;
    Candidates cut(const float *logits, const Step &step) const;
    Candidates cut_by_mirostat(const float *logits, const Step &step) const;
    size_t mu_place(uint64_t index) const;

    Settings settings_;
    std::vector<std::pair<uint64_t, double>> mus_;  // Mirostat's bound, from each of these indices on
};

}  // namespace llama_cpp

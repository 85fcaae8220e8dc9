// Choosing the next token: small steps over an array of candidates, and the chain that generation uses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace llama_cpp {

struct Candidate {
    int32_t id;
    float logit;
    float p;  // valid after softmax
};

// Every step needs at least one item and leaves at least one. Among equal logits the lower id is better.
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

// The k best logits, unsorted, in one pass. Logits of minus infinity are left out.
// Throws std::invalid_argument on a NaN, or if none is left.
Candidates best_of(const float *logits, size_t n_vocab, size_t k);

void apply_penalties(Candidates &candidates, std::vector<int32_t> recent, const Penalties &penalties);
void keep_top_k(Candidates &candidates, size_t k);
// Keeps the fewest best candidates whose probabilities reach p.
void keep_top_p(Candidates &candidates, double p, size_t min_keep = 1);
// Keeps the candidates that are at least p times as likely as the best.
void keep_min_p(Candidates &candidates, double p, size_t min_keep = 1);
// A temperature of 0 keeps the best candidate alone.
void apply_temperature(Candidates &candidates, float temperature);
void softmax(Candidates &candidates);

// Number `index` of the stream `seed`, in [0, 1). It has no state, so a draw can be repeated or skipped.
double uniform(uint64_t seed, uint64_t index);
// The candidate at which the running sum of probabilities passes u.
int32_t draw(const Candidates &candidates, double u);

class Sampler {
public:
    struct Settings {
        float temperature = 1;
        int64_t top_k = 0;  // 0 or less keeps all
        double top_p = 1;
        double min_p = 0;
        Penalties penalties;
        uint64_t seed = 0;
    };

    explicit Sampler(const Settings &settings);

    Candidates distribution(const float *logits, size_t n_vocab, const std::vector<int32_t> &recent) const;
    int32_t sample(const float *logits, size_t n_vocab, const std::vector<int32_t> &recent,
                   uint64_t index) const;

private:
    Settings settings_;
};

}  // namespace llama_cpp

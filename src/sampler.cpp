#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <string>

namespace llama_cpp {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();

constexpr auto better = [](const Candidate &a, const Candidate &b) {
    return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
};

auto at(std::vector<Candidate> &items, size_t index) {
    return items.begin() + static_cast<std::ptrdiff_t>(index);
}

float best_logit(const Candidates &candidates) {
    return std::min_element(candidates.items.begin(), candidates.items.end(), better)->logit;
}

// Leaves the k best items, with the worst of them last.
void cut_to_best(std::vector<Candidate> &items, size_t k) {
    std::nth_element(items.begin(), at(items, k - 1), items.end(), better);
    items.resize(k);
}

// Fills [begin, end) with the best of the items from `begin` on, in order.
void sort_stretch(std::vector<Candidate> &items, size_t begin, size_t end) {
    std::nth_element(at(items, begin), at(items, end - 1), items.end(), better);
    std::sort(at(items, begin), at(items, end), better);
}

// A NaN passes too. The loop has no branch, so that the compiler vectorizes it.
bool any_passes(const float *logits, size_t n, float threshold) {
    uint32_t n_passing = 0;
    for (size_t i = 0; i < n; i++) n_passing += !(logits[i] <= threshold);
    return n_passing != 0;
}

// The k best logits after the penalties are among these: the recent tokens, which a penalty may move
// either way, and the k best of the others.
Candidates contenders(const float *logits, size_t n_vocab, size_t k, std::vector<int32_t> recent) {
    std::sort(recent.begin(), recent.end());
    recent.erase(std::unique(recent.begin(), recent.end()), recent.end());
    Candidates candidates = best_of(logits, n_vocab, k + recent.size());
    auto &items = candidates.items;
    const auto is_recent = [&](const Candidate &item) {
        return std::binary_search(recent.begin(), recent.end(), item.id);
    };
    items.erase(std::remove_if(items.begin(), items.end(), is_recent), items.end());
    for (const int32_t id : recent) {
        if (id < 0 || static_cast<size_t>(id) >= n_vocab) {
            throw std::invalid_argument("The recent token " + std::to_string(id) +
                                        " is outside the vocabulary of " + std::to_string(n_vocab) + ".");
        }
        if (logits[id] != kNever) items.push_back({id, logits[id], 0});
    }
    return candidates;
}

// SplitMix64's output function.
uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
}

void require(bool holds, const char *message) {
    if (!holds) throw std::invalid_argument(message);
}

}  // namespace

Candidates best_of(const float *logits, size_t n_vocab, size_t k) {
    constexpr size_t kBlock = 64;
    k = std::max<size_t>(std::min(k, n_vocab), 1);
    Candidates candidates;
    auto &items = candidates.items;
    items.reserve(std::min(2 * k + kBlock, n_vocab));

    // The threshold is the k-th best at the last cut. It soon rises so far that most blocks are skipped.
    float threshold = kNever;
    for (size_t begin = 0; begin < n_vocab; begin += kBlock) {
        const size_t end = std::min(begin + kBlock, n_vocab);
        if (!any_passes(logits + begin, end - begin, threshold)) continue;
        for (size_t i = begin; i < end; i++) {
            if (logits[i] <= threshold) continue;
            if (std::isnan(logits[i])) {
                throw std::invalid_argument("The logit of token " + std::to_string(i) + " is NaN.");
            }
            items.push_back({static_cast<int32_t>(i), logits[i], 0});
        }
        if (items.size() >= 2 * k) {
            cut_to_best(items, k);
            threshold = items.back().logit;
        }
    }
    require(!items.empty(), "No token can be chosen: no logit is above minus infinity.");
    if (items.size() > k) cut_to_best(items, k);
    return candidates;
}

void apply_penalties(Candidates &candidates, std::vector<int32_t> recent, const Penalties &penalties) {
    std::sort(recent.begin(), recent.end());
    for (Candidate &item : candidates.items) {
        const auto [first, last] = std::equal_range(recent.begin(), recent.end(), item.id);
        if (first == last) continue;
        // In doubles no term overflows, so infinities never meet to make a NaN.
        double logit = item.logit;
        logit = logit > 0 ? logit / penalties.repeat : logit * penalties.repeat;
        logit -= static_cast<double>(last - first) * penalties.frequency + penalties.presence;
        item.logit = static_cast<float>(logit);
        candidates.sorted = false;
    }
}

void keep_top_k(Candidates &candidates, size_t k) {
    k = std::clamp<size_t>(k, 1, candidates.items.size());
    if (!candidates.sorted) sort_stretch(candidates.items, 0, k);
    candidates.items.resize(k);
    candidates.sorted = true;
}

void keep_top_p(Candidates &candidates, double p, size_t min_keep) {
    if (p >= 1) return;
    softmax(candidates);
    auto &items = candidates.items;
    // A few tokens hold most of the mass, so sort only as far as the sum gets.
    size_t n_sorted = candidates.sorted ? items.size() : 0;
    size_t n_kept = 0;
    double mass = 0;
    do {
        if (n_kept == n_sorted) {
            n_sorted = std::min(std::max<size_t>(256, 8 * n_sorted), items.size());
            sort_stretch(items, n_kept, n_sorted);
        }
        mass += items[n_kept++].p;
    } while (n_kept < items.size() && (mass < p || n_kept < min_keep));
    items.resize(n_kept);
    candidates.sorted = true;
}

void keep_min_p(Candidates &candidates, double p, size_t min_keep) {
    if (p <= 0) return;
    auto &items = candidates.items;
    const double least = best_logit(candidates) + std::log(std::min(p, 1.0));
    const auto unlikely = [least](const Candidate &item) { return item.logit < least; };
    const auto n_unlikely = static_cast<size_t>(std::count_if(items.begin(), items.end(), unlikely));
    if (items.size() - n_unlikely < min_keep) {
        keep_top_k(candidates, min_keep);
    } else {
        items.erase(std::remove_if(items.begin(), items.end(), unlikely), items.end());
    }
}

void apply_temperature(Candidates &candidates, float temperature) {
    // Below this the choice is greedy anyway, and the quotients could overflow.
    constexpr float kColdest = 1e-20f;
    if (temperature < kColdest) {
        keep_top_k(candidates, 1);
        return;
    }
    for (Candidate &item : candidates.items) item.logit /= temperature;
}

void softmax(Candidates &candidates) {
    const float best = best_logit(candidates);
    double sum = 0;
    for (Candidate &item : candidates.items) {
        item.p = item.logit == best ? 1 : std::exp(item.logit - best);  // the best may be infinite
        sum += item.p;
    }
    for (Candidate &item : candidates.items) item.p = static_cast<float>(item.p / sum);
}

double uniform(uint64_t seed, uint64_t index) {
    // The seed is mixed first, or else some seeds would give shifted copies of one stream.
    const uint64_t bits = mix(mix(seed) + (index + 1) * 0x9e3779b97f4a7c15);
    return static_cast<double>(bits >> 11) * 0x1p-53;
}

int32_t draw(const Candidates &candidates, double u) {
    int32_t chosen = candidates.items.front().id;
    for (const Candidate &item : candidates.items) {
        if (item.p == 0) continue;  // not even when rounding leaves the sum short of u
        chosen = item.id;
        u -= item.p;
        if (u < 0) break;
    }
    return chosen;
}

Sampler::Sampler(const Settings &settings) : settings_(settings) {
    const Penalties &penalties = settings.penalties;
    require(std::isfinite(settings.temperature) && settings.temperature >= 0,
            "temperature must be finite and at least 0.");
    require(settings.top_p >= 0 && settings.top_p <= 1, "top_p must be from 0 to 1.");
    require(settings.min_p >= 0 && settings.min_p <= 1, "min_p must be from 0 to 1.");
    require(std::isfinite(penalties.repeat) && penalties.repeat > 0,
            "repeat_penalty must be finite and above 0.");
    require(std::isfinite(penalties.frequency), "frequency_penalty must be finite.");
    require(std::isfinite(penalties.presence), "presence_penalty must be finite.");
}

Candidates Sampler::distribution(const float *logits, size_t n_vocab,
                                 const std::vector<int32_t> &recent) const {
    size_t k = n_vocab;
    if (settings_.top_k > 0) k = static_cast<size_t>(std::min<uint64_t>(k, uint64_t(settings_.top_k)));
    if (settings_.temperature == 0) k = 1;

    Candidates candidates;
    if (settings_.penalties.any()) {
        candidates = contenders(logits, n_vocab, k, recent);
        apply_penalties(candidates, recent, settings_.penalties);
    } else {
        candidates = best_of(logits, n_vocab, k);
    }
    if (k < n_vocab) keep_top_k(candidates, k);
    keep_top_p(candidates, settings_.top_p);
    keep_min_p(candidates, settings_.min_p);
    apply_temperature(candidates, settings_.temperature);
    softmax(candidates);
    return candidates;
}

int32_t Sampler::sample(const float *logits, size_t n_vocab, const std::vector<int32_t> &recent,
                        uint64_t index) const {
    return draw(distribution(logits, n_vocab, recent), uniform(settings_.seed, index));
}

}  // namespace llama_cpp

#include "sampler.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <string>

namespace llama_cpp {
namespace {

constexpr auto better = [](const Candidate &a, const Candidate &b) {
    return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
};

auto at(std::vector<Candidate> &items, size_t index) {
    return items.begin() + static_cast<std::ptrdiff_t>(index);
}

bool is_possible(const Candidate &item) { return item.logit > kNever; }

// How far a logit lies below the best, which may be infinite.
float gap(float logit, float best) { return logit == best ? 0 : logit - best; }

// So that a banned token counts for as little as one that was never there.
void drop_impossible(std::vector<Candidate> &items) {
    if (std::none_of(items.begin(), items.end(), is_possible)) return;
    items.erase(std::remove_if(items.begin(), items.end(), std::not_fn(is_possible)), items.end());
}

// Leaves the k best items, with the worst of them last.
void cut_to_best(std::vector<Candidate> &items, size_t k) {
    std::nth_element(items.begin(), at(items, k - 1), items.end(), better);
    items.resize(k);
}

// An order is given by a rank: the least comes first, and among equal ones the better.
constexpr auto best_first = [](const Candidate &item) { return -item.logit; };

template <class Rank>
auto order_of(Rank rank) {
    return [rank](const Candidate &a, const Candidate &b) {
        const auto of_a = rank(a), of_b = rank(b);
        return of_a <= of_b && (of_a < of_b || better(a, b));
    };
}

// A whole vocabulary takes several times as long by comparisons.
template <class Rank>
void radix_sort(Candidate *items, size_t n, Rank rank) {
    const auto key = [rank](const Candidate &item) {
        const float value = static_cast<float>(rank(item)) + 0.0f;  // which makes -0 into 0
        uint32_t bits;
        std::memcpy(&bits, &value, sizeof bits);
        return bits ^ (-(bits >> 31) | 1u << 31);
    };
    constexpr uint32_t kBits = 11, kDigits = 1 << kBits;
    std::vector<Candidate> spare(items, items + n);
    Candidate *from = spare.data(), *to = items;  // three passes end in `items`
    for (uint32_t shift = 0; shift < 32; shift += kBits, std::swap(from, to)) {
        std::array<uint32_t, kDigits> places{};
        for (size_t i = 0; i < n; i++) places[(key(from[i]) >> shift) % kDigits]++;
        std::exclusive_scan(places.begin(), places.end(), places.begin(), 0u);
        for (size_t i = 0; i < n; i++) to[places[(key(from[i]) >> shift) % kDigits]++] = from[i];
    }
    for (size_t begin = 0, end = 1; begin < n; begin = end++) {
        while (end < n && key(items[end]) == key(items[begin])) end++;
        if (end - begin > 1) std::sort(items + begin, items + end, order_of(rank));
    }
}

// Fills [begin, end) with the first of the items from `begin` on, in order. Returns where the order ends,
// which may be further on.
template <class Rank>
size_t sort_stretch(std::vector<Candidate> &items, size_t begin, size_t end, Rank rank) {
    constexpr size_t kLeastForRadix = 1024;
    const size_t n_left = items.size() - begin;
    if ((end - begin) * 32 < n_left) {
        // Few of many are wanted, so most fail one comparison with a heap's top and never move.
        std::partial_sort(at(items, begin), at(items, end), items.end(), order_of(rank));
    } else if (n_left < kLeastForRadix) {
        std::nth_element(at(items, begin), at(items, end - 1), items.end(), order_of(rank));
        std::sort(at(items, begin), at(items, end), order_of(rank));
    } else {
        radix_sort(&items[begin], n_left, rank);
        return items.size();
    }
    return end;
}

// Keeps the fewest first items whose probabilities add up to enough. A few tokens hold most of the mass,
// so it sorts only as far as the sum gets.
template <class Rank, class Enough>
void keep_mass(std::vector<Candidate> &items, bool sorted, size_t min_keep, Rank rank, Enough is_enough) {
    size_t n_sorted = sorted ? items.size() : 0;
    size_t n_kept = 0;
    double mass = 0;
    do {
        if (n_kept == n_sorted) {
            const size_t n_wanted = std::min(std::max<size_t>(256, 8 * n_sorted), items.size());
            n_sorted = sort_stretch(items, n_kept, n_wanted, rank);
        }
        mass += items[n_kept++].p;
    } while (n_kept < items.size() && (!is_enough(mass) || n_kept < min_keep));
    items.resize(n_kept);
}

// A NaN passes too. The loop has no branch, so that the compiler vectorizes it.
bool any_passes(const float *logits, size_t n, float threshold) {
    uint32_t n_passing = 0;
    for (size_t i = 0; i < n; i++) n_passing += !(logits[i] <= threshold);
    return n_passing != 0;
}

// The k best logits after the penalties are among these: the recent tokens, which a penalty may move
// either way, and the k best of the others.
Candidates contenders(const float *logits, size_t n_vocab, size_t k, float floor,
                      std::vector<int32_t> recent) {
    std::sort(recent.begin(), recent.end());
    recent.erase(std::unique(recent.begin(), recent.end()), recent.end());
    Candidates candidates = best_of(logits, n_vocab, k + recent.size(), floor);
    auto &items = candidates.items;
    const auto is_recent = [&](const Candidate &item) {
        return std::binary_search(recent.begin(), recent.end(), item.id);
    };
    items.erase(std::remove_if(items.begin(), items.end(), is_recent), items.end());
    for (const int32_t id : recent) {
        check_token("The recent token ", id, n_vocab);
        if (logits[id] > kNever) items.push_back({id, logits[id], 0});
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

void require_some(const Candidates &candidates) {
    require(!candidates.items.empty(), "No token can be chosen: no logit is above minus infinity.");
}

}  // namespace

void check_token(const char *role, int32_t id, size_t n_vocab) {
    if (id >= 0 && static_cast<size_t>(id) < n_vocab) return;
    throw std::invalid_argument(role + std::to_string(id) + " is outside the vocabulary of " +
                                std::to_string(n_vocab) + ".");
}

void refuse_nan(int32_t id) {
    throw std::invalid_argument("The logit of token " + std::to_string(id) + " is NaN.");
}

Candidates best_of(const float *logits, size_t n_vocab, size_t k, float floor) {
    constexpr size_t kBlock = 64;
    k = std::max<size_t>(std::min(k, n_vocab), 1);
    Candidates candidates;
    auto &items = candidates.items;
    if (floor == kNever) items.reserve(std::min(2 * k + kBlock, n_vocab));

    // The threshold is the k-th best at the last cut. It soon rises so far that most blocks are skipped.
    float threshold = floor;
    for (size_t begin = 0; begin < n_vocab; begin += kBlock) {
        const size_t end = std::min(begin + kBlock, n_vocab);
        if (!any_passes(logits + begin, end - begin, threshold)) continue;
        for (size_t i = begin; i < end; i++) {
            const float logit = logits[i];
            if (logit <= threshold) continue;
            if (std::isnan(logit)) refuse_nan(static_cast<int32_t>(i));
            Candidate &item = items.emplace_back();  // a copy of a temporary would stall on its stores
            item.id = static_cast<int32_t>(i);
            item.logit = logit;
        }
        if (items.size() >= 2 * k) {
            cut_to_best(items, k);
            threshold = items.back().logit;
        }
    }
    if (items.size() > k) cut_to_best(items, k);
    return candidates;
}

LogSoftmax::LogSoftmax(const float *logits, size_t n_vocab) {
    const Candidates best = best_of(logits, n_vocab, 1);
    require_some(best);
    best_ = best.items[0].logit;
    double sum = 0;
    for (size_t i = 0; i < n_vocab; i++) sum += std::exp(gap(logits[i], best_));
    log_sum_ = std::log(sum);
}

double LogSoftmax::operator()(float logit) const { return gap(logit, best_) - log_sum_; }

void apply_guidance(const float *logits, const float *guidance, size_t n_vocab, double scale, float *out) {
    const LogSoftmax own(logits, n_vocab), guiding(guidance, n_vocab);
    for (size_t i = 0; i < n_vocab; i++) {
        const double to = own(logits[i]), from = guiding(guidance[i]);
        // No line leads through minus infinity, so such a token keeps its own value.
        out[i] = static_cast<float>(std::isinf(to) || std::isinf(from) ? to : from + scale * (to - from));
    }
}

void apply_penalties(Candidates &candidates, std::vector<int32_t> recent, const Penalties &penalties) {
    if (!penalties.any()) return;
    std::sort(recent.begin(), recent.end());
    // One bit spares nearly all of a whole vocabulary the search.
    std::bitset<1 << 14> may_be_recent;
    const auto bit = [&](int32_t id) { return static_cast<uint32_t>(id) % may_be_recent.size(); };
    for (const int32_t id : recent) may_be_recent[bit(id)] = true;
    for (Candidate &item : candidates.items) {
        if (!may_be_recent[bit(item.id)]) continue;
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

void apply_mask(Candidates &candidates, const Mask &allowed) {
    for (Candidate &item : candidates.items) {
        if (allowed.allows(static_cast<size_t>(item.id))) continue;
        item = {item.id, kNever, 0};
        candidates.sorted = false;
    }
}

void keep_top_k(Candidates &candidates, size_t k) {
    k = std::clamp<size_t>(k, 1, candidates.items.size());
    if (!candidates.sorted) sort_stretch(candidates.items, 0, k, best_first);
    candidates.items.resize(k);
    candidates.sorted = true;
}

void keep_top_p(Candidates &candidates, double p, size_t min_keep) {
    if (p >= 1) return;
    softmax(candidates);
    keep_mass(candidates.items, candidates.sorted, min_keep, best_first,
              [p](double mass) { return mass >= p; });
    candidates.sorted = true;
}

void keep_min_p(Candidates &candidates, double p, size_t min_keep) {
    if (p <= 0) return;
    auto &items = candidates.items;
    const double least = greedy(candidates).logit + std::log(std::min(p, 1.0));
    const auto unlikely = [least](const Candidate &item) { return item.logit < least; };
    const auto n_unlikely = static_cast<size_t>(std::count_if(items.begin(), items.end(), unlikely));
    if (items.size() - n_unlikely < min_keep) {
        keep_top_k(candidates, min_keep);
    } else {
        items.erase(std::remove_if(items.begin(), items.end(), unlikely), items.end());
    }
}

void keep_tail_free(Candidates &candidates, double z, size_t min_keep) {
    if (z >= 1) return;
    auto &items = candidates.items;
    drop_impossible(items);
    if (items.size() <= 2) return;
    keep_top_k(candidates, items.size());
    softmax(candidates);

    const size_t n_bends = items.size() - 2;
    const auto bend = [&](size_t i) { return std::abs(items[i].p - 2.0 * items[i + 1].p + items[i + 2].p); };
    double total = 0;
    for (size_t i = 0; i < n_bends; i++) total += bend(i);
    const bool is_straight = total <= 1e-6;  // the bends are only rounding, so all count alike
    double share = 0;
    for (size_t i = 0; i < n_bends; i++) {
        share += is_straight ? 1 / static_cast<double>(n_bends) : bend(i) / total;
        if (share > z && i >= std::max<size_t>(min_keep, 1)) return items.resize(i);
    }
}

void keep_typical(Candidates &candidates, double p, size_t min_keep) {
    if (p >= 1) return;
    auto &items = candidates.items;
    drop_impossible(items);
    softmax(candidates);
    // A surprise is as far from the entropy as its logit is from the mean logit.
    const float best = greedy(candidates).logit;
    double mean = 0;
    for (const Candidate &item : items)
        if (item.p > 0) mean += static_cast<double>(item.p) * gap(item.logit, best);
    const auto distance = [best, mean](const Candidate &item) {
        return std::abs(gap(item.logit, best) - mean);
    };
    keep_mass(items, false, min_keep, distance, [p](double mass) { return mass > p; });
    candidates.sorted = false;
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

void apply_dynamic_temperature(Candidates &candidates, double least, double most, double exponent) {
    softmax(candidates);
    double entropy = 0, n_possible = 0;
    for (const Candidate &item : candidates.items) {
        if (item.p > 0) entropy -= item.p * std::log(item.p);
        n_possible += is_possible(item);
    }
    if (n_possible <= 1) return;
    const double evenness = std::clamp(entropy / std::log(n_possible), 0.0, 1.0);
    const double temperature = least + (most - least) * std::pow(evenness, exponent);
    constexpr double kHottest = std::numeric_limits<float>::max();
    apply_temperature(candidates, static_cast<float>(std::min(temperature, kHottest)));
    softmax(candidates);
}

void softmax(Candidates &candidates) {
    const float best = greedy(candidates).logit;
    double sum = 0;
    for (Candidate &item : candidates.items) {
        item.p = std::exp(gap(item.logit, best));
        sum += item.p;
    }
    for (Candidate &item : candidates.items) item.p = static_cast<float>(item.p / sum);
}

void keep_mirostat(Candidates &candidates, double mu, size_t m, size_t n_vocab) {
    auto &items = candidates.items;
    drop_impossible(items);
    m = std::clamp<size_t>(m, 1, items.size());
    if (!candidates.sorted) sort_stretch(items, 0, m, best_first);
    // Zipf's exponent, by least squares over the ratios of neighbours' probabilities.
    double products = 0, squares = 0;
    for (size_t i = 0; i + 1 < m; i++) {
        const double ranks = std::log1p(1 / static_cast<double>(i + 1));
        products -= ranks * gap(items[i + 1].logit, items[i].logit);
        squares += ranks * ranks;
    }
    const double exponent = products / squares, excess = exponent - 1;
    const double log_n = std::log(static_cast<double>(n_vocab));
    const double factor = excess == 0 ? 1 / log_n : excess / -std::expm1(-excess * log_n);
    const double k = std::exp((std::log(factor) + mu * std::log(2.0)) / exponent);
    // A lone or certain candidate makes k a NaN, which also keeps one.
    keep_top_k(candidates, k >= 1 ? static_cast<size_t>(std::min(k, static_cast<double>(items.size()))) : 1);
}

void keep_mirostat_v2(Candidates &candidates, double mu) {
    softmax(candidates);
    auto &items = candidates.items;
    const Candidate best = greedy(candidates);
    const double least = std::exp2(-mu);
    const auto surprising = [least](const Candidate &item) { return item.p < least || item.p == 0; };
    items.erase(std::remove_if(items.begin(), items.end(), surprising), items.end());
    if (items.empty()) items.push_back(best);
    keep_top_k(candidates, items.size());
}

double next_mu(double mu, const Candidate &drawn, double tau, double eta) {
    return mu - eta * (-std::log2(static_cast<double>(drawn.p)) - tau);
}

const Candidate &greedy(const Candidates &candidates) {
    const Candidate *best = &candidates.items.front();
    float logit = best->logit;  // in a register, so that no comparison waits for the one before it
    for (const Candidate &item : candidates.items) {
        if (item.logit < logit || !better(item, *best)) continue;
        best = &item;
        logit = item.logit;
    }
    return *best;
}

double uniform(uint64_t seed, uint64_t index) {
    // The seed is mixed first, or else some seeds would give shifted copies of one stream.
    const uint64_t bits = mix(mix(seed) + (index + 1) * 0x9e3779b97f4a7c15);
    return static_cast<double>(bits >> 11) * 0x1p-53;
}

const Candidate &draw(const Candidates &candidates, double u) {
    const Candidate *chosen = &candidates.items.front();
    for (const Candidate &item : candidates.items) {
        if (item.p == 0) continue;  // not even when rounding leaves the sum short of u
        chosen = &item;
        u -= item.p;
        if (u < 0) break;
    }
    return *chosen;
}

Sampler::Sampler(const Settings &settings) : settings_(settings), mus_{{0, 2 * settings.mirostat_tau}} {
    const Penalties &penalties = settings.penalties;
    require(std::isfinite(settings.temperature) && settings.temperature >= 0,
            "temperature must be finite and at least 0.");
    require(settings.top_p >= 0 && settings.top_p <= 1, "top_p must be from 0 to 1.");
    require(settings.min_p >= 0 && settings.min_p <= 1, "min_p must be from 0 to 1.");
    require(std::isfinite(penalties.repeat) && penalties.repeat > 0,
            "repeat_penalty must be finite and above 0.");
    require(std::isfinite(penalties.frequency), "frequency_penalty must be finite.");
    require(std::isfinite(penalties.presence), "presence_penalty must be finite.");
    require(settings.tfs_z >= 0 && settings.tfs_z <= 1, "tfs_z must be from 0 to 1.");
    require(settings.typical_p >= 0 && settings.typical_p <= 1, "typical_p must be from 0 to 1.");
    const auto is_size = [](double value) { return std::isfinite(value) && value >= 0; };
    require(is_size(settings.dynatemp_range), "dynatemp_range must be finite and at least 0.");
    require(is_size(settings.dynatemp_exponent), "dynatemp_exponent must be finite and at least 0.");
    require(settings.mirostat_mode >= 0 && settings.mirostat_mode <= 2, "mirostat_mode must be 0, 1 or 2.");
    require(is_size(settings.mirostat_tau), "mirostat_tau must be finite and at least 0.");
    require(is_size(settings.mirostat_eta), "mirostat_eta must be finite and at least 0.");
    for (const auto &[id, bias] : settings.logit_bias)
        require(bias < -kNever, "A value of logit_bias must be finite or minus infinity.");
}

// A copy of the logits, with the bias and the mask.
std::vector<float> Sampler::restricted(const Step &step) const {
    std::vector<float> logits(step.logits, step.logits + step.n_vocab);
    for (const auto &[id, bias] : settings_.logit_bias) {
        check_token("The biased token ", id, step.n_vocab);
        float &logit = logits[static_cast<size_t>(id)];
        logit = bias == kNever ? kNever : logit + bias;
    }
    if (!step.allowed) return logits;
    for (size_t begin = 0; begin < step.n_vocab; begin += 32) {
        const uint32_t word = step.allowed->word(begin / 32);
        float *const row = &logits[begin];
        const size_t n = std::min<size_t>(32, step.n_vocab - begin);
        if (word == 0) {
            std::fill_n(row, n, kNever);
            continue;
        }
        for (uint32_t forbidden = ~word; forbidden != 0; forbidden &= forbidden - 1) {
            const auto place = static_cast<size_t>(__builtin_ctz(forbidden));
            if (place < n) row[place] = kNever;
        }
    }
    return logits;
}

// Tokens with their penalties, among which are the k best of those that are then above `floor`.
Candidates Sampler::penalized(const float *logits, const Step &step, size_t k, float floor) const {
    Candidates candidates = settings_.penalties.any()
                                ? contenders(logits, step.n_vocab, k, floor, step.recent)
                                : best_of(logits, step.n_vocab, k, floor);
    if (candidates.items.empty() && step.allowed) {
        throw DeadEnd(settings_.logit_bias.empty()
                          ? "The grammar allows no token here that the model can give."
                          : "The grammar allows no token here but those that logit_bias bans.");
    }
    require_some(candidates);
    apply_penalties(candidates, step.recent, settings_.penalties);
    return candidates;
}

// A draw walks the candidates in the order that this leaves them in, so the text of a seed depends on it.
Candidates Sampler::cut(const float *logits, const Step &step) const {
    const Settings &s = settings_;
    size_t k = step.n_vocab;
    if (s.top_k > 0) k = static_cast<size_t>(std::min<uint64_t>(k, uint64_t(s.top_k)));
    if (s.temperature == 0) k = 1;

    // Where no earlier cut needs the whole vocabulary, what min-p will drop is never gathered.
    float floor = kNever;
    if (k == step.n_vocab && s.min_p > 0 && s.top_p == 1 && s.tfs_z == 1 && s.typical_p == 1) {
        const double least = greedy(penalized(logits, step, 1)).logit + std::log(s.min_p);
        floor = std::nextafter(static_cast<float>(least), kNever);
    }
    Candidates candidates = penalized(logits, step, k, floor);
    if (k < step.n_vocab) keep_top_k(candidates, k);
    keep_tail_free(candidates, s.tfs_z);
    keep_typical(candidates, s.typical_p);
    keep_top_p(candidates, s.top_p);
    keep_min_p(candidates, s.min_p);
    if (s.dynatemp_range > 0) {
        const double middle = s.temperature;
        apply_dynamic_temperature(candidates, std::max(0.0, middle - s.dynatemp_range),
                                  middle + s.dynatemp_range, s.dynatemp_exponent);
    } else {
        apply_temperature(candidates, s.temperature);
    }
    return candidates;
}

Candidates Sampler::cut_by_mirostat(const float *logits, const Step &step) const {
    constexpr size_t kFitted = 100;  // the m of Mirostat's paper
    const double mu = mus_[mu_place(step.index)].second;
    Candidates candidates = penalized(logits, step, settings_.temperature == 0 ? 1 : step.n_vocab);
    apply_temperature(candidates, settings_.temperature);
    if (settings_.mirostat_mode == 1) {
        keep_mirostat(candidates, mu, kFitted, step.n_vocab);
    } else {
        keep_mirostat_v2(candidates, mu);
    }
    return candidates;
}

size_t Sampler::mu_place(uint64_t index) const {
    size_t place = mus_.size() - 1;
    while (mus_[place].first > index) place--;
    return place;
}

Candidates Sampler::distribution(const Step &step) const {
    const bool is_restricted = step.allowed || !settings_.logit_bias.empty();
    const std::vector<float> copy = is_restricted ? restricted(step) : std::vector<float>();
    const float *logits = is_restricted ? copy.data() : step.logits;
    Candidates candidates = settings_.mirostat_mode ? cut_by_mirostat(logits, step) : cut(logits, step);
    softmax(candidates);
    return candidates;
}

int32_t Sampler::sample(const Step &step) {
    const Candidates candidates = distribution(step);
    const Candidate &drawn = draw(candidates, uniform(settings_.seed, step.index));
    if (settings_.mirostat_mode) {
        mus_.resize(mu_place(step.index) + 1);
        const double mu = next_mu(mus_.back().second, drawn, settings_.mirostat_tau, settings_.mirostat_eta);
        mus_.emplace_back(step.index + 1, mu);
    }
    return drawn.id;
}

}  // namespace llama_cpp

#include "batch.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace llama_cpp {

void check_sequence_id(int32_t id) {
    if (id < 0 || id > kMaxSequenceId) {
        throw std::invalid_argument("The sequence id " + std::to_string(id) + " is not from 0 to " +
                                    std::to_string(kMaxSequenceId) + ".");
    }
}

Batch::Batch(std::vector<int32_t> token_ids, std::vector<float> token_embeddings,
             std::vector<int32_t> token_positions, const std::vector<int32_t> &seq_counts,
             std::vector<int32_t> seq_ids, std::vector<bool> wanted_tokens)
    : tokens(std::move(token_ids)),
      embeddings(std::move(token_embeddings)),
      positions(std::move(token_positions)),
      wanted(std::move(wanted_tokens)),
      seq_ids_(std::move(seq_ids)),
      starts_{0} {
    if (positions.empty()) throw std::invalid_argument("The batch holds no tokens.");
    for (const int32_t count : seq_counts) {
        if (count < 1)
            throw std::invalid_argument("Token " + std::to_string(starts_.size() - 1) +
                                        " of the batch belongs to no sequence.");
        starts_.push_back(starts_.back() + static_cast<size_t>(count));
    }
    const bool has_inputs =
        embeddings.empty() ? tokens.size() == size() : tokens.empty() && embeddings.size() % size() == 0;
    if (!has_inputs || wanted.size() != size() || seq_counts.size() != size() ||
        starts_.back() != seq_ids_.size()) {
        throw std::invalid_argument("The arrays of the batch differ in length.");
    }
    std::for_each(seq_ids_.begin(), seq_ids_.end(), check_sequence_id);
}

size_t Batch::n_wanted() const { return static_cast<size_t>(std::count(wanted.begin(), wanted.end(), true)); }

size_t Batch::piece_end(size_t begin, size_t max_tokens) const {
    const Sequences first = sequences(begin);
    size_t end = begin + 1;
    for (; end < std::min(size(), begin + max_tokens); end++) {
        const Sequences next = sequences(end);
        const bool either_is_shared = first.size() > 1 || next.size() > 1;
        if (either_is_shared && !std::equal(first.begin(), first.end(), next.begin(), next.end())) break;
    }
    return end;
}

}  // namespace llama_cpp

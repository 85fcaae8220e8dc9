// The tokens of one decode, and the pieces in which the engine takes them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace llama_cpp {

constexpr int32_t kMaxSequenceId = 65535;

void check_sequence_id(int32_t id);

// How long recurrent layers keep their state after a token, if it is not its sequence's last.
enum class Keep : uint8_t { kNot, kUntilNextDecode, kAsCheckpoint };

class Batch {
public:
    struct Sequences {
        const int32_t *first, *last;
        const int32_t *begin() const { return first; }
        const int32_t *end() const { return last; }
        size_t size() const { return static_cast<size_t>(last - first); }
    };

    // It has ids or embeddings, not both. Token i belongs to the next seq_counts[i] of seq_ids.
    Batch(std::vector<int32_t> token_ids, std::vector<float> token_embeddings,
          std::vector<int32_t> token_positions, const std::vector<int32_t> &seq_counts,
          std::vector<int32_t> seq_ids, std::vector<bool> wanted_tokens);

    size_t size() const { return positions.size(); }
    size_t embedding_width() const { return embeddings.size() / size(); }
    size_t n_wanted() const;
    Sequences sequences(size_t token) const {
        return {&seq_ids_[starts_[token]], seq_ids_.data() + starts_[token + 1]};
    }

    // Where the piece from `begin` ends. Tokens that several sequences share come in a piece of their own:
    // they are computed once, and the other sequences get their rows before going on.
    size_t piece_end(size_t begin, size_t max_tokens) const;

    const std::vector<int32_t> tokens;
    const std::vector<float> embeddings;
    const std::vector<int32_t> positions;
    const std::vector<bool> wanted;
    std::vector<Keep> kept;  // for each token, or else empty, and a prompt's end is a checkpoint

private:
    const std::vector<int32_t> seq_ids_;
    std::vector<size_t> starts_;
};

}  // namespace llama_cpp

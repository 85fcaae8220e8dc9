// The merge loop of a SentencePiece BPE vocabulary.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace llama_cpp {

class SentencePiece {
public:
    // A piece's index is its id, and an empty piece is never produced. `byte_ids` holds the token that
    // stands for each of the 256 bytes where no piece covers a character.
    SentencePiece(std::vector<std::string> pieces, std::vector<float> scores,
                  const std::vector<int32_t> &byte_ids);

    // The index points into the pieces, so a copy would dangle.
    SentencePiece(const SentencePiece &) = delete;
    SentencePiece &operator=(const SentencePiece &) = delete;

    // Starts from UTF-8 characters and joins the neighbours that make the best-scored piece, the leftmost
    // among equals, until none are left. Takes O(n log n) time, and is safe from many threads.
    std::vector<int32_t> encode(std::string_view text) const;

private:
    // The piece's id, or -1.
    int32_t find(std::string_view piece) const;

    std::vector<std::string> pieces_;
    std::vector<float> scores_;
    std::array<int32_t, 256> byte_ids_{};
    std::unordered_map<std::string_view, int32_t> ids_;
};

}  // namespace llama_cpp

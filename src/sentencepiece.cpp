#include "sentencepiece.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <queue>
#include <stdexcept>
#include <utility>

namespace llama_cpp {
namespace {

constexpr size_t kMaxSize = std::numeric_limits<int32_t>::max();

// Two neighbouring symbols that together are a piece, as byte offsets into the text.
struct Merge {
    float score;
    uint32_t begin, middle, end;

    bool operator<(const Merge &other) const {
        return score != other.score ? score < other.score : begin > other.begin;
    }
};

bool continues_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

}  // namespace

SentencePiece::SentencePiece(std::vector<std::string> pieces, std::vector<float> scores,
                             const std::vector<int32_t> &byte_ids)
    : pieces_(std::move(pieces)), scores_(std::move(scores)) {
    if (pieces_.size() > kMaxSize || scores_.size() != pieces_.size()) {
        throw std::invalid_argument("there must be one score for each piece");
    }
    // NaN has no place in the heap's order.
    if (std::any_of(scores_.begin(), scores_.end(), [](float score) { return std::isnan(score); })) {
        throw std::invalid_argument("a piece's score is not a number");
    }
    const auto n_pieces = static_cast<int32_t>(pieces_.size());
    const auto is_piece = [&](int32_t id) { return id >= 0 && id < n_pieces; };
    if (byte_ids.size() != byte_ids_.size() || !std::all_of(byte_ids.begin(), byte_ids.end(), is_piece)) {
        throw std::invalid_argument("each of the 256 bytes needs the id of a piece");
    }
    std::copy(byte_ids.begin(), byte_ids.end(), byte_ids_.begin());

    ids_.reserve(pieces_.size());
    for (int32_t id = 0; id < n_pieces; ++id) {
        ids_[pieces_[static_cast<size_t>(id)]] = id;
    }
}

int32_t SentencePiece::find(std::string_view piece) const {
    const auto found = ids_.find(piece);
    return found == ids_.end() ? -1 : found->second;
}

std::vector<int32_t> SentencePiece::encode(std::string_view text) const {
    if (text.size() > kMaxSize) {
        throw std::invalid_argument("a text of 2 GiB or more cannot be tokenized");
    }
    const auto size = static_cast<uint32_t>(text.size());

    // A symbol goes by the offset of its first byte. `next` is 0 where no symbol begins.
    std::vector<uint32_t> next(size + 1), previous(size + 1);
    std::priority_queue<Merge> merges;
    const auto offer = [&](uint32_t begin, uint32_t middle) {
        const uint32_t end = next[middle];
        const int32_t id = find(text.substr(begin, end - begin));
        if (id >= 0) merges.push({scores_[static_cast<size_t>(id)], begin, middle, end});
    };

    for (uint32_t begin = 0; begin < size; begin = next[begin]) {
        uint32_t end = begin + 1;
        while (end < size && continues_character(text[end])) ++end;
        next[begin] = end;
        previous[end] = begin;
        if (begin > 0) offer(previous[begin], begin);
    }

    while (!merges.empty()) {
        const Merge merge = merges.top();
        merges.pop();
        // A better merge may have taken either half since this one was offered.
        if (next[merge.begin] != merge.middle || next[merge.middle] != merge.end) continue;
        next[merge.begin] = merge.end;
        next[merge.middle] = 0;
        previous[merge.end] = merge.begin;
        if (merge.begin > 0) offer(previous[merge.begin], merge.begin);
        if (merge.end < size) offer(merge.begin, merge.end);
    }

    std::vector<int32_t> tokens;
    for (uint32_t begin = 0; begin < size; begin = next[begin]) {
        const std::string_view symbol = text.substr(begin, next[begin] - begin);
        if (const int32_t id = find(symbol); id >= 0) {
            tokens.push_back(id);
        } else {
            for (const char byte : symbol) tokens.push_back(byte_ids_[static_cast<unsigned char>(byte)]);
        }
    }
    return tokens;
}

}  // namespace llama_cpp

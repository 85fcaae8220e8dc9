#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "bindings/bindings.h"
#include "sentencepiece.h"

namespace llama_cpp {

void bind_text(py::module_ &module) {
    using Scores = Converted<float>;

    py::class_<SentencePiece>(module, "SentencePiece")
        .def(py::init([](std::vector<std::string> pieces, const Scores &scores,
                         const std::vector<int32_t> &byte_ids) {
                 std::vector<float> values(scores.data(), scores.data() + scores.size());
                 return std::make_unique<SentencePiece>(std::move(pieces), std::move(values), byte_ids);
             }),
             py::arg("pieces"), py::arg("scores"), py::arg("byte_ids"))
        .def(
            "encode",
            [](const SentencePiece &self, const py::bytes &text) {
                const std::string_view view = text;
                std::vector<int32_t> tokens;
                without_gil([&] { tokens = self.encode(view); });
                return tokens;
            },
            py::arg("text"));
}

}  // namespace llama_cpp

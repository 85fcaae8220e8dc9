// The engine's statuses as exceptions, and its objects as owners.
#pragma once

#include <memory>
#include <stdexcept>

#include "ggml-plan.h"

namespace llama_cpp {

struct EngineFailure : std::runtime_error {
    EngineFailure(ggml_status failure, const char *message) : std::runtime_error(message), status(failure) {}
    ggml_status status;
};

inline void check(ggml_status status) {
    if (status != GGML_OK) throw EngineFailure(status, ggml_last_error());
}

template <class Object>
using Owned = std::unique_ptr<Object, void (*)(Object *)>;

// Calls an engine function whose last argument receives a new object.
template <class Object, class Create, class... Arguments>
Owned<Object> make_owned(void (*destroy)(Object *), Create create, Arguments... arguments) {
    Object *object = nullptr;
    check(create(arguments..., &object));
    return {object, destroy};
}

}  // namespace llama_cpp

// Long native calls: other Python threads go on, and Ctrl-C is heard.
#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <thread>

#include "engine.h"

namespace llama_cpp {

class ReleasedGil {
public:
    ReleasedGil() : state_(PyEval_SaveThread()) {}
    ReleasedGil(const ReleasedGil &) = delete;
    ~ReleasedGil() { acquire(); }

    // Runs Python's signal handlers. True if one raised; its exception is then pending.
    bool check_signals() {
        acquire();
        const bool raised = PyErr_CheckSignals() != 0;
        state_ = PyEval_SaveThread();
        return raised;
    }

private:
    // Before 3.14, Python ends a daemon thread that asks for the GIL during shutdown by unwinding it, which
    // aborts the process at the first destructor. Such a thread waits for the exit here instead.
    [[gnu::noinline]] void acquire() {
        struct Park {
            bool is_unwinding = true;
            ~Park() {
                while (is_unwinding) std::this_thread::sleep_for(std::chrono::hours(1));
            }
        } park;
        PyEval_RestoreThread(state_);
        park.is_unwinding = false;
    }

    PyThreadState *state_;
};

template <class Call>
auto without_gil(Call &&call) {
    const ReleasedGil released;
    return call();
}

// Calls call(control) without the GIL. The control stops the engine when a signal handler raises.
template <class Call>
void interruptibly(int32_t n_threads, Call &&call) {
    using Clock = std::chrono::steady_clock;
    static constexpr auto kInterval = std::chrono::milliseconds(100);
    struct Watch {
        ReleasedGil released;
        Clock::time_point due = Clock::now() + kInterval;
    };
    const auto should_stop = [](void *data) {
        Watch &watch = *static_cast<Watch *>(data);
        if (Clock::now() < watch.due) return false;
        const bool raised = watch.released.check_signals();
        watch.due = Clock::now() + kInterval;
        return raised;
    };

    // Handlers run on the main thread only, so another has no cause to wait for the GIL.
    const auto main_thread = pybind11::module_::import("threading").attr("main_thread")().attr("ident");
    const bool is_main = main_thread.cast<unsigned long>() == PyThread_get_thread_ident();
    try {
        Watch watch;
        call(ggml_control{n_threads, is_main ? +should_stop : nullptr, &watch});
    } catch (const EngineFailure &failure) {
        if (failure.status == GGML_ERROR_CANCELLED) throw pybind11::error_already_set();
        throw;
    }
}

}  // namespace llama_cpp

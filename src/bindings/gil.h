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
        if (!may_get_signals_) return false;
        acquire();
        bool raised = PyErr_CheckSignals() != 0;
        try {
            // Handlers run on the main thread only, so another has no cause to wait for the GIL again.
            if (!raised) may_get_signals_ = is_main_thread();
        } catch (pybind11::error_already_set &error) {
            error.restore();
            raised = true;
        }
        state_ = PyEval_SaveThread();
        return raised;
    }

private:
    static bool is_main_thread() {
        const pybind11::object main = pybind11::module_::import("threading").attr("main_thread")();
        return main.attr("ident").cast<unsigned long>() == PyThread_get_thread_ident();
    }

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
    bool may_get_signals_ = true;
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

    try {
        Watch watch;
        call(ggml_control{n_threads, should_stop, &watch});
    } catch (const EngineFailure &failure) {
        if (failure.status == GGML_ERROR_CANCELLED) throw pybind11::error_already_set();
        throw;
    }
}

}  // namespace llama_cpp

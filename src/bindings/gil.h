// Long native calls: other Python threads go on, and Ctrl-C is heard.
#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <thread>

#include "engine.h"

namespace llama_cpp {

// Signal handlers run on this thread only, so no other has cause to wait for the GIL during a call.
inline unsigned long main_thread_id;

// Call when the module loads. In a forked child, the thread that forked is the main one.
inline void follow_main_thread() {
    namespace py = pybind11;
    main_thread_id =
        py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
    const py::object at_fork = py::getattr(py::module_::import("os"), "register_at_fork", py::none());
    if (!at_fork.is_none())
        at_fork(py::arg("after_in_child") =
                    py::cpp_function([] { main_thread_id = PyThread_get_thread_ident(); }));
}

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

    const bool is_main = PyThread_get_thread_ident() == main_thread_id;
    try {
        Watch watch;
        call(ggml_control{n_threads, is_main ? +should_stop : nullptr, &watch});
    } catch (const EngineFailure &failure) {
        if (failure.status == GGML_ERROR_CANCELLED) throw pybind11::error_already_set();
        throw;
    }
}

}  // namespace llama_cpp

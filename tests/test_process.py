"""A model among the other things in a process: forks, signals, closing, exit, and the standard streams."""

import gc
import threading
import weakref
from pathlib import Path

import pytest

from api_support import DEADLINE, Spy, random_tokens, run_python
from llama_cpp import ClosedError, Model


def assert_quiet_success(process):
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")


def test_a_load_and_a_generation_print_nothing_and_import_little(tiny_gguf):
    code = """
        import sys
        import llama_cpp
        heavy = {"tokenizers", "jinja2", "huggingface_hub", "gguf", "tqdm", "asyncio", "torch"}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
        model = llama_cpp.Model(sys.argv[1], n_gpu_layers=0)
        model.generate([1, 2], max_tokens=3)
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
        list(model.stream_chat("Hello", max_tokens=3))
    """
    assert_quiet_success(run_python(code, tiny_gguf))


def test_the_child_of_a_fork_generates_even_if_a_step_was_under_way(tiny_gguf):
    code = """
        import os, sys, threading, warnings
        from llama_cpp import Context, EngineError, Model
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads

        model = Model(sys.argv[1], n_threads=2)
        expected = model.generate("Hello", max_tokens=8, seed=1)
        context = Context(model)
        context.eval([1, 2, 3], 0)
        inherited = model.stream("Hello")

        # Another thread holds both locks at the fork.
        held, forked = threading.Event(), threading.Event()
        def hold():
            with model._loaded().scheduler._driving, context._lock:
                held.set()
                forked.wait()
        threading.Thread(target=hold).start()
        held.wait()

        if (child := os.fork()) == 0:
            assert model.generate("Hello", max_tokens=8, seed=1) == expected
            context.eval([4], 3)
            assert (context.logits == model.eval([1, 2, 3, 4])).all()
            try:
                next(inherited)
            except EngineError as error:
                sys.exit("fork" not in str(error))
            sys.exit("the parent's stream went on")
        forked.set()
        assert os.waitpid(child, 0)[1] == 0
        list(inherited)
        assert model.generate("Hello", max_tokens=8, seed=1) == expected
    """
    assert_quiet_success(run_python(code, tiny_gguf))


def test_exit_with_a_live_stream_and_a_running_thread(tiny_gguf):
    code = """
        import sys, threading
        from llama_cpp import Model
        model = Model(sys.argv[1], n_threads=2)
        stream = model.stream("Hello", seed=1)
        next(stream)
        running = threading.Event()
        def work():
            while True:
                model.eval([1] * 300, logits_all=True)
                running.set()
        threading.Thread(target=work, daemon=True).start()
        running.wait()
    """
    assert_quiet_success(run_python(code, tiny_gguf))


def test_ctrl_c_stops_a_long_prompt_at_once(tiny_gguf):
    model = Model(tiny_gguf, n_ubatch=8)
    spy, prompt = Spy(model), random_tokens(400)

    def interrupt(tokens):
        if len(spy.batches) == 3:
            raise KeyboardInterrupt

    spy.before_decode = interrupt
    kept = model.stream(prompt)
    for call in (lambda: next(kept), lambda: model.generate(prompt), lambda: model.eval(prompt)):
        with pytest.raises(KeyboardInterrupt):
            call()
    assert spy.take_count() == 24
    spy.before_decode = lambda tokens: None
    model.eval([1])
    assert spy.take_count() == 1  # nothing of the three calls goes on
    assert (model.eval(prompt) == Model(tiny_gguf).eval(prompt)).all()


def test_real_signals_at_random_moments_leave_every_thread_right(tiny_gguf):
    code = """
        import random, signal, sys, threading
        from llama_cpp import Model
        model = Model(sys.argv[1], n_ctx=150, n_ubatch=16)
        prompts = [list(range(20, 20 + n)) for n in (5, 30, 60)]
        def run(i):
            return model.generate(prompts[i], max_tokens=10, seed=i).tokens
        expected = [run(i) for i in range(3)]

        done, wrong = threading.Event(), []
        def bystander():
            while not done.is_set():
                wrong.append(run(2) != expected[2])
        thread = threading.Thread(target=bystander)
        thread.start()

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sys.unraisablehook = lambda report: signal.setitimer(signal.ITIMER_REAL, 0.001)  # lost in a callback
        random.seed(0)
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 4e-3))
                while True:
                    wrong.append(run(i := random.randrange(2)) != expected[i])
            except KeyboardInterrupt:
                pass
        done.set()
        thread.join()
        assert wrong and not any(wrong)
        assert [run(i) for i in range(3)] == expected
    """
    assert_quiet_success(run_python(code, tiny_gguf))


def test_close_during_other_threads_calls(tiny_gguf):
    model = Model(tiny_gguf, n_ubatch=8)
    spy, outcomes = Spy(model), []
    in_step, closed = threading.Event(), threading.Event()
    spy.before_decode = lambda tokens: (in_step.set(), closed.wait(DEADLINE))

    def work():
        try:
            outcomes.append(model.generate(random_tokens(100)))
        except Exception as error:
            outcomes.append(type(error))

    threads = [threading.Thread(target=work, daemon=True) for _ in range(3)]
    for thread in threads:
        thread.start()
    in_step.wait(DEADLINE)
    model.close()
    closed.set()
    for thread in threads:
        thread.join(DEADLINE)
    assert outcomes == [ClosedError] * 3
    assert spy.take_count() == 8


@pytest.mark.parametrize("way", ["close", "drop"])
def test_memory_is_returned_without_the_garbage_collector(tiny_gguf, tmp_path, way):
    path = tmp_path / "own.gguf"
    path.write_bytes(tiny_gguf.read_bytes())
    maps = Path("/proc/self/maps")
    gc.disable()
    try:
        model = Model(path)
        model.chat("Hello", max_tokens=3)
        stream = model.stream("Hello", seed=1)
        next(stream)
        state = model._loaded()
        held = [weakref.ref(part) for part in (state.file, state.network, state.scheduler._open().plan)]
        del state
        assert not maps.exists() or str(path) in maps.read_text()
        if way == "close":
            model.close()  # the stream is still alive
        else:
            del model, stream
        assert [part() for part in held] == [None] * 3
        assert not maps.exists() or str(path) not in maps.read_text()
    finally:
        gc.enable()

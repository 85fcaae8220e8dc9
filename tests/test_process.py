"""A model among the other things in a process: forks, signals, closing, exit, and the standard streams."""

import gc
import platform
import shutil
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest

from api_support import DEADLINE, Spy, random_tokens, run_python
from llama_cpp import ClosedError, Model
from tiny_models import exact_logits, write_llama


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


def test_close_twice_and_any_use_after_it(tiny_gguf):
    model = Model(tiny_gguf)
    stream = model.stream_chat("Hello", json_schema={"type": "object"})
    model.close()
    model.close()
    for use in (
        model.eval,
        model.generate,
        model.chat,
        model.stream_chat,
        model.tokenize_chat,
        model.tokenize,
    ):
        with pytest.raises(ClosedError):
            use("Hello")
    for call in (lambda: model.loglikelihood("a", ["b"]), lambda: next(stream)):
        with pytest.raises(ClosedError):
            call()


# Shows a process 64 cores, and the files under $FAKE_ROOT in place of those that describe its limits.
MACHINE = r"""
    #define _GNU_SOURCE
    #include <dlfcn.h>
    #include <sched.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <string.h>
    int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *set) {
        memset(set, 0, size);
        memset(set, 255, 8);
        return 0;
    }
    FILE *fopen64(const char *path, const char *mode) {
        char moved[4096];
        const int is_fake = !strncmp(path, "/sys/", 5) || !strcmp(path, "/proc/self/cgroup");
        snprintf(moved, sizeof moved, "%s%s", is_fake ? getenv("FAKE_ROOT") : "", path);
        return ((FILE *(*)(const char *, const char *))dlsym(RTLD_NEXT, "fopen64"))(moved, mode);
    }
    FILE *fopen(const char *path, const char *mode) { return fopen64(path, mode); }
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or not shutil.which("cc"), reason="needs glibc and cc")
def test_a_container_allowed_2_of_64_cores_runs_2_threads(tiny_gguf, tmp_path, monkeypatch):
    shim = tmp_path / "machine.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", shim, "-xc", "-", "-ldl"], input=MACHINE, text=True, check=True
    )
    groups = "sys/fs/cgroup"
    machines = {
        "free": {"proc/self/cgroup": "0::/", f"{groups}/cpu.max": "max 100000"},
        "v1": {
            "proc/self/cgroup": "4:cpu,cpuacct:/box",
            f"{groups}/cpu/box/cpu.cfs_quota_us": "200000",
            f"{groups}/cpu/box/cpu.cfs_period_us": "100000",
        },
        "v2": {"proc/self/cgroup": "0::/pod/box", f"{groups}/pod/cpu.max": "200000 100000"},
    }
    for machine, files in machines.items():
        for name, text in files.items():
            (tmp_path / machine / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / machine / name).write_text(text + "\n")
    code = """
        import os, sys
        from llama_cpp import Model
        models = []
        for os.environ["FAKE_ROOT"] in sys.argv[2:]:
            before = set(os.listdir("/proc/self/task"))
            models.append(Model(sys.argv[1]))
            models[-1].eval([1] * 300)
            print(1 + len(set(os.listdir("/proc/self/task")) - before))
    """
    for name, value in {"LD_PRELOAD": shim, "FAKE_ROOT": tmp_path, "OPENBLAS_NUM_THREADS": 1}.items():
        monkeypatch.setenv(name, str(value))
    process = run_python(code, tiny_gguf, *(tmp_path / machine for machine in machines))
    assert process.stdout.split() == ["64", "2", "2"], process.stderr


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
@pytest.mark.parametrize(("cpu", "path"), [("Nehalem", "scalar"), ("Haswell", "avx2")])
def test_an_old_cpu_takes_a_slower_path(tmp_path, cpu, path):
    file = write_llama(tmp_path / "mixed.gguf", types=("Q4_0", "F16", "Q8_0"), n_layer=1)
    code = (
        "import sys, llama_cpp; model = llama_cpp.Model(sys.argv[1]); model.generate([1], max_tokens=2);"
        "print(llama_cpp._native.supported_isas()[-1], *model.eval([1, 2, 3]))"
    )
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", code, file]
    process = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=False)
    assert process.returncode == 0, process.stderr
    taken, *logits = process.stdout.split()
    assert taken == path
    # Activations are rounded to int8.
    assert list(map(float, logits)) == pytest.approx(exact_logits(file, [1, 2, 3])[-1].tolist(), abs=0.1)

"""Signals, forks, threads and cores, each in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run(script, **environment):
    script = "import hotset, os, signal, threading, time\n" + textwrap.dedent(script)
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, "-c", script]
    return subprocess.check_output(
        command, env=inherited | environment, text=True, timeout=120
    ).split()


def test_another_thread_can_run_and_interrupt_a_call_that_would_take_hours():
    assert run("""
        m = hotset.Model("pythia-14m")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        expected = m.generate("a", 5)
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            m.generate(["a"] * 50_000, 2000, ignore_eos=True)
        except KeyboardInterrupt:
            print(m.generate("a", 5) == expected)
    """) == ["True"]


def test_a_child_that_is_forked_in_mid_generation_works():
    assert run("""
        m = hotset.Model("pythia-14m")
        expected, stream = m.generate("a", 20), m.stream("a", 2000)
        busy = threading.Thread(target=m.generate, args=(["b"] * 8, 1000))
        busy.start()
        time.sleep(0.05)
        if os.fork() == 0:
            print(m.generate("a", 20) == expected, flush=True)
            try:
                next(stream)
            except RuntimeError:
                print("refused")
            raise SystemExit
        print(os.wait()[1], m.generate("a", 20) == expected)
    """) == ["True", "refused", "0", "True"]


def test_omp_num_threads_is_honoured():
    assert run("print(hotset.Model('pythia-14m').info.threads)", OMP_NUM_THREADS="1") == ["1"]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_only_named_cores_are_pinned():
    assert run("""
        for cores in None, sorted(os.sched_getaffinity(0))[:2]:
            m = hotset.Model("pythia-14m", threads=2, cores=cores)
            m.generate("a", 5)
            masks = [os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task")]
            print(sum(len(mask) == 1 for mask in masks))
    """) == ["0", "1"]

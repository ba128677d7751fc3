"""Runs Python programs in forks of a process that has imported PyTorch, which saves each about five seconds.

A program gets a process of its own, with its own signals, exit code and shutdown. trainprobe is not imported in it yet.
Tests of what happens while the interpreter starts or PyTorch is imported need a cold one: `torch_runs.python`.
"""

import atexit
import contextlib
import functools
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path


@functools.cache
def _server():
    """It ends when its input does, with this process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, __file__], env=os.environ | {"OMP_NUM_THREADS": "1"}, **pipes)
    atexit.register(server.__exit__, None, None, None)
    return server


class Process:
    """Like `subprocess.Popen` for `python *arguments`, with the paths of the files that get its output."""

    def __init__(self, arguments, stdout, stderr, cwd=".", env=os.environ):
        self._folder = tempfile.TemporaryDirectory()
        self._code = Path(self._folder.name, "code")
        paths = [os.path.abspath(path) for path in (self._code, stdout, stderr, cwd)]
        print(json.dumps([list(map(str, arguments)), dict(env), *paths]), file=_server().stdin, flush=True)
        self.pid = int(_server().stdout.readline())

    def poll(self):
        return int(text) if self._code.exists() and (text := self._code.read_text()) else None

    def kill(self):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def wait(self, timeout=300):
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if time.monotonic() > deadline:
                self.kill()
                raise TimeoutError(f"process {self.pid} has not ended")
            time.sleep(0.02)
        return code


def python(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        code = Process(arguments, *outputs).wait()
        return subprocess.CompletedProcess(arguments, code, *(path.read_text() for path in outputs))


def command(*arguments):
    return python("-m", "trainprobe", *arguments)


def _serve():
    """Returns only in a program's process. A process between the two waits for it and writes down its exit code."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            arguments, env, code, *paths = json.loads(line)
            if not (pid := os.fork()):
                return arguments, env, *paths
            try:
                print(pid, flush=True)
                Path(code).write_text(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
            finally:
                os._exit(0)
    os._exit(0)


if __name__ == "__main__":
    import gc

    import torch._dynamo  # noqa: F401 - every optimizer imports it

    gc.freeze()
    sys.argv, env, stdout, stderr, cwd = _serve()
    for number, path in enumerate((os.devnull, stdout, stderr)):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND), number)
    os.chdir(cwd), os.environ.clear(), os.environ.update(env)
    sys.path[:1] = os.path.dirname(os.path.abspath(sys.argv[0])), *filter(None, env.get("PYTHONPATH", "").split(":"))
    if sys.argv[0] == "-m":  # the folder of "-m" is the working one, as it should be
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")

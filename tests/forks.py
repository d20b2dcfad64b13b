"""Real processes, forked from a server that has imported their code, which takes up to seconds each time.

A server starts when it is first needed. A test about starting or ending the interpreter uses `subprocess`.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import threading
from multiprocessing import context, forkserver
from pathlib import Path

from tests.spread import LONG

_SERVERS, _STARTING = {}, threading.Lock()


class _Process(context.ForkServerProcess):
    @staticmethod
    def _Popen(process):
        # multiprocessing knows of one server, which is left to the benchmarks.
        with _STARTING:
            usual = forkserver.connect_to_new_process
            forkserver.connect_to_new_process = _SERVERS[process.modules].connect_to_new_process
            try:
                return context.ForkServerProcess._Popen(process)
            finally:
                forkserver.connect_to_new_process = usual


class Forks(context.ForkServerContext):
    """A multiprocessing context with its own server. Modules that are not installed are passed over."""

    def __init__(self, *modules):
        self._modules = modules
        _SERVERS[modules] = forkserver.ForkServer()
        _SERVERS[modules].set_forkserver_preload(["tests.gc_paused", *modules, "tests.gc_frozen"])

    def Process(self, **options):
        process = _Process(**options)
        process.modules = self._modules
        return process

    def python(self, *arguments, cwd=".", env=None, input="", package=None, check=False):
        """As `subprocess.run([sys.executable, *arguments], capture_output=True, encoding="utf-8")`.

        With `package`, agentstate is imported anew from that folder. The long form starts a new interpreter.
        """
        arguments, env = [*map(str, arguments)], dict(os.environ if env is None else env)
        if LONG:
            env |= {"PYTHONPATH": str(package)} if package else {}
            options = {"cwd": package or cwd, "env": env, "input": input, "check": check}
            return subprocess.run(
                [sys.executable, *arguments], capture_output=True, encoding="utf-8", **options
            )
        with tempfile.TemporaryDirectory() as folder:
            streams = [Path(folder, name) for name in ("in", "out", "err")]
            streams[0].write_text(input, encoding="utf-8")
            process = self.Process(target=_python, args=(arguments, cwd, env, streams, package))
            process.start()
            try:
                process.join()
            finally:
                process.kill()
            printed = [each.read_text(encoding="utf-8") for each in streams[1:]]
        assert not (check and process.exitcode), printed[1]
        return subprocess.CompletedProcess(arguments, process.exitcode, *printed)


def _python(arguments, cwd, env, streams, package):
    for number, (name, path) in enumerate(zip(("stdin", "stdout", "stderr"), streams, strict=True)):
        mode, errors = "w" if number else "r", "backslashreplace" if number == 2 else "strict"
        with open(path, mode) as file:
            os.dup2(file.fileno(), number)
        setattr(sys, name, open(number, mode, 1, "utf-8", errors, closefd=False))  # noqa: SIM115
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    multiprocessing.set_start_method(None, force=True)
    sys.path.insert(0, os.getcwd() if arguments[0] in ("-c", "-m") else os.path.dirname(arguments[0]))
    if package:
        sys.path.insert(0, str(package))
        for name in [name for name in sys.modules if name.partition(".")[0] in ("agentstate", "tests")]:
            del sys.modules[name]
        assert Path(__import__("agentstate").__file__).is_relative_to(package)
    match arguments:
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            main = sys.modules["__main__"] = type(sys)("__main__")
            exec(code, vars(main))
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case _:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")


_OWN = (
    "anyio._backends._asyncio",
    "pytest",
    "rich.progress",
    "typer._adapters",
    "whoosh.lang.snowball.english",
    "tests.forks",
    "tests.warm_up",
    "tests.cli.warm_up",
)
PROCESSES = Forks(*_OWN, "tests.durability.programs", "tests.runs.agent", "tests.runs.chaos")
# A second server, since a fork takes longer the more has been imported.
FRAMEWORKS = Forks(
    *_OWN,
    "tests.integrations.warm_up",
    "tests.integrations.drivers.strands",
    "tests.integrations.test_guarantees",
    "agentstate.integrations.anthropic",
    "langgraph.checkpoint.sqlite",
    "openai.resources.chat",
    "strands._context_manager.context_manager",
)

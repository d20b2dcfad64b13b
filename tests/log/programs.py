"""Small programs, run in processes of their own."""

import contextlib
import subprocess
import sys
import textwrap

from agentstate import SyncSessionStore, connect
from tests.forks import PROCESSES

PRELUDE = """
import asyncio, os, sys, threading
from agentstate import *
store = connect(sys.argv[1])
def say(text, id="s"): return store.append(id, [Message.user(text)])
"""


def command(code, *arguments):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(code), *map(str, arguments)]


def run(code, *arguments, status=0):
    """Run to the end. A program that hangs fails the test."""
    done = subprocess.run(command(code, *arguments), capture_output=True, text=True, timeout=60)
    assert done.returncode == status, done.stderr
    return done


def run_forked(code, *arguments):
    """For a program that is not about how the interpreter ends."""
    PROCESSES.python(*command(code, *arguments)[1:], check=True)


def _run_at(barrier, code, *arguments):
    sys.argv[1:], names = map(str, arguments), {"__name__": "__main__"}
    exec(PRELUDE, names)
    barrier.wait(90)
    exec(textwrap.dedent(code), names)


def run_together(code, location, count):
    """Run copies that all start at one moment. Each has its number in `sys.argv[2]`."""
    barrier = PROCESSES.Barrier(count)
    processes = [PROCESSES.Process(target=_run_at, args=(barrier, code, location, n)) for n in range(count)]
    with contextlib.ExitStack() as stack:
        for process in processes:
            process.start()
            stack.callback(process.kill)
        for process in processes:
            process.join(90)
        assert [process.exitcode for process in processes] == [0] * count


def stored_texts(location, id="s"):
    with SyncSessionStore(connect(location)) as store:
        return [message.text for message in store.session(id).messages()]

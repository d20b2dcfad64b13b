"""A throwaway PostgreSQL server on loopback, run by a user other than root."""

import atexit
import contextlib
import functools
import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

USER = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None


def skip(reason):
    """CI sets the variable, so that a missing server cannot pass for a passing test."""
    (pytest.fail if os.environ.get("AGENTSTATE_REQUIRE_POSTGRES") else pytest.skip)(reason)


def program(name):
    places = [*sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), os.environ["PATH"], "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(places)) or skip(f"{name} is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def own_folder():
    with tempfile.TemporaryDirectory(prefix="agentstate-pg-") as folder:
        if USER:
            shutil.chown(folder, USER)
        yield Path(folder)


@functools.cache
def _empty_cluster():
    """Made once, since a copy takes a fraction of the time of initdb."""
    atexit.register((stack := contextlib.ExitStack()).close)
    data = stack.enter_context(own_folder()) / "data"
    options = ["-U", "agent", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync"]
    command = [program("initdb"), "-D", data, *options]
    subprocess.run(command, user=USER, cwd=data.parent, check=True, capture_output=True)
    return data


class Server:
    def __init__(self, folder, *settings):
        self.folder, self.data, self.port = folder, folder / "data", free_port()
        self.url = f"postgresql://agent@127.0.0.1:{self.port}/postgres"
        self._settings = [
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            "max_connections=200",
            *settings,
        ]
        subprocess.run(["cp", "-Rp", _empty_cluster(), self.data], user=USER, cwd=folder, check=True)

    def start(self):
        command = [
            program("postgres"),
            "-D",
            self.data,
            "-p",
            str(self.port),
            *(f"--{each}" for each in self._settings),
        ]
        log = self.folder / "log"
        ready = [program("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        deadline, self.process = time.monotonic() + 60, None
        while self.process is None or subprocess.run(ready).returncode:
            assert time.monotonic() < deadline, log.read_text()
            if (
                self.process is None or self.process.poll() is not None
            ):  # After a crash, it may take a second try.
                with log.open("a") as file:
                    self.process = subprocess.Popen(
                        command, user=USER, cwd=self.folder, stdout=file, stderr=file
                    )
            time.sleep(0.02)

    def crash(self):
        """An immediate shutdown: nothing is flushed, and the next start has to recover from the WAL."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()


@contextlib.contextmanager
def running_server(*settings):
    with own_folder() as folder:
        server = Server(folder, *settings)
        server.start()
        try:
            yield server
        finally:
            server.crash()


@contextlib.contextmanager
def running_pooler(server):
    """The URL of a PgBouncer in transaction mode, with three connections to the server."""
    port = free_port()
    with own_folder() as folder:
        (folder / "pooler.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={server.port} user=agent\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nmax_client_conn = 500\nserver_round_robin = 1\n"
        )
        process = subprocess.Popen([program("pgbouncer"), "-q", "pooler.ini"], user=USER, cwd=folder)
        try:
            while subprocess.run(
                [program("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(port)]
            ).returncode:
                assert process.poll() is None
            yield f"postgresql://agent@127.0.0.1:{port}/postgres"
        finally:
            process.kill()
            process.wait()

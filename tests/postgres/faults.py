"""A server that tests may crash, and a loopback proxy that loses what passes through it."""

import asyncio
import contextlib
import uuid

import pytest

from tests.postgres_server import running_pooler, running_server

asyncpg = pytest.importorskip("asyncpg")


@pytest.fixture(scope="module", name="server")
def own_server():
    with running_server("fsync=on") as server:
        yield server


@pytest.fixture(scope="module", name="pooler")
def own_pooler(server):
    with running_pooler(server) as url:
        yield url


def new_store(url, lease=1):
    return f"{url}?schema=test_{uuid.uuid4().hex}&lease={lease}"


async def ask(server, statement):
    connection = await asyncpg.connect(server.url)
    try:
        return await connection.fetchval(statement)
    finally:
        await connection.close()


OTHERS = "FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"


async def drop_connections(server):
    return await ask(server, f"SELECT count(pg_terminate_backend(pid)) {OTHERS}")


class Proxy:
    """`fail(n, how)` strikes the nth packet that clients send from now on.

    The connection is cut "before" or "after" the packet is passed on, or in place of its "answer". Or it goes
    "silent" in place of the answer, and stays open.
    """

    def __init__(self, server):
        self._port, self._writers = server.port, []
        self._left, self._how, self.struck, self.is_mute = -1, None, False, False

    def fail(self, n, how):
        self._left, self._how, self.struck = n, how, False

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"postgresql://agent@127.0.0.1:{self._listener.sockets[0].getsockname()[1]}/postgres"
        return self

    async def __aexit__(self, *_):
        self.stop()
        await asyncio.sleep(0.01)

    def stop(self):
        self._listener.close()
        for writer in self._writers:
            writer.close()

    async def _serve(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += to_client, to_server
        fault = None

        async def requests():
            nonlocal fault
            while data := await from_client.read(1 << 20):
                if self.is_mute:
                    continue
                self._left -= 1
                if self._left == 0:
                    fault, self.struck = self._how, True
                if fault != "before":
                    to_server.write(data)
                if fault in ("before", "after"):
                    return

        async def answers():
            while (data := await from_server.read(1 << 20)) and fault != "answer":
                if not fault:
                    to_client.write(data)
            if fault == "silent":
                await to_client.wait_closed()

        async def relay(direction):
            with contextlib.suppress(OSError):
                await direction()
            to_client.close()
            to_server.close()

        await asyncio.gather(relay(requests), relay(answers))

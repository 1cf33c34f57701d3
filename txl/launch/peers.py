"""A line between the launchers of one job, so that a failure on one machine stops the others at once.

MindSpore's heartbeat would do so only after MS_NODE_TIMEOUT, which must be long because it bounds other waits too.
"""

import socket
from contextlib import suppress

from txl.errors import InputError
from txl.launch.machines import Machines

HELLO = b"txl launcher\n"
DONE = b"done"
MOST_BYTES = 8192


class Peers:
    """Machine 0 listens on the port after the scheduler's, and each other machine connects. With one, it is idle.

    Each side sends HELLO, and at its end DONE or its failure. Then it hangs up.
    """

    def __init__(self, machines: Machines) -> None:
        self._address = (machines.master_addr, machines.master_port + 1)
        self._must_call = machines.node_rank > 0
        self._heard: dict[socket.socket, bytes] = {}
        self._listener = None
        if machines.node_rank == 0:
            listen(machines.master_addr, machines.master_port).close()  # the scheduler's would fail obscurely
            if machines.nnodes > 1:
                self._listener = listen(*self._address)
                self._listener.setblocking(False)

    def failure(self) -> str | None:
        """What went wrong on another machine, if anything has."""
        self._connect()
        for line in list(self._heard):
            try:
                chunk = line.recv(MOST_BYTES)
            except BlockingIOError:
                continue
            except OSError:
                chunk = b""
            if chunk:
                self._heard[line] = (self._heard[line] + chunk)[:MOST_BYTES]
                continue
            line.close()
            heard = self._heard.pop(line)
            if heard.startswith(HELLO) and heard != HELLO + DONE:  # a port scan must not end a run
                return heard.removeprefix(HELLO).decode(errors="replace") or "its launcher was lost."
        return None

    def hang_up(self, failure: str | None) -> None:
        self._connect()
        for line in self._heard:
            with line, suppress(OSError):
                line.sendall(failure.encode()[:MOST_BYTES] if failure else DONE)
                line.shutdown(socket.SHUT_WR)
        self._heard.clear()
        if self._listener:
            self._listener.close()
            self._listener = None

    def _connect(self) -> None:
        with suppress(OSError):  # nobody else is there yet
            while self._listener:
                self._greet(self._listener.accept()[0])
            if self._must_call:
                self._greet(socket.create_connection(self._address, timeout=1))
                self._must_call = False

    def _greet(self, line: socket.socket) -> None:
        line.setblocking(False)
        self._heard[line] = b""
        line.sendall(HELLO)


def listen(address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((address, port))
    except OSError as error:
        raise InputError(
            f"Cannot listen on {address}:{port} ({error.strerror}). master_addr must be an address of machine 0,"
            " and master_port a free port there."
        ) from error

"""A line between two nodes. Each end repeats its state, so that silence means trouble."""

import json
import socket
import threading
import time
from contextlib import suppress
from typing import Any

_BEAT = 0.25
_LONGEST_LINE = 2**16


class Link:
    """`ours` is sent again and again, and `theirs` is the last that came. `patience` is the longest silence."""

    def __init__(self, connection: socket.socket, ours: dict[str, Any], patience: float) -> None:
        self.ours = ours
        self.theirs: dict[str, Any] = {}
        self.lost: str | None = None  # once the other end is lost, how, as in "is gone"
        self._connection = connection
        self._patience = patience
        self._closing = False
        connection.settimeout(patience)
        self._sender = threading.Thread(target=self._send, daemon=True)
        self._sender.start()
        threading.Thread(target=self._listen, daemon=True).start()

    def _send(self) -> None:
        with suppress(OSError), self._connection:
            while not self.lost:
                last = self._closing
                self._connection.sendall(json.dumps(dict(self.ours)).encode() + b"\n")
                if last:
                    self._connection.shutdown(socket.SHUT_WR)
                    return
                time.sleep(_BEAT)

    def _listen(self) -> None:
        how = "is gone"
        try:
            with self._connection.makefile("rb") as lines:
                while True:
                    state = json.loads(lines.readline(_LONGEST_LINE))  # a ValueError at the end of the stream
                    if not isinstance(state, dict):
                        break
                    self.theirs = state
        except TimeoutError:
            how = f"has been silent for {self._patience:g} s"
        except (OSError, ValueError, RecursionError):
            pass
        self.lost = how

    def close(self) -> None:
        """Send our last state, and hang up."""
        self._closing = True
        self._sender.join(2)

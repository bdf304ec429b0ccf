"""`accelerate launch`, with two changes to PyTorch's agent.

Its store would listen on every interface, and lets anyone in. And it would kill the ranks 30 s after a SIGTERM,
in the middle of the save that the signal asks for; the job ends them itself.
"""

import signal
import socket
from typing import Any

from accelerate.commands.launch import main
from torch.distributed import TCPStore
from torch.distributed.elastic.multiprocessing import api
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous


def _bound_store(host: str, port: int, world_size: int, is_master: bool, *more: Any, **options: Any) -> TCPStore:
    if is_master:
        options["master_listen_fd"] = socket.create_server((host, port), backlog=4096).detach()
    return TCPStore(host, port, world_size, is_master, *more, **options)


def _on_signal(signum: int, frame: Any, end_ranks: Any = api._terminate_process_handler) -> None:
    if signum != signal.SIGTERM:
        end_ranks(signum, frame)


if __name__ == "__main__":
    api._terminate_process_handler = _on_signal
    static_tcp_rendezvous.TCPStore = _bound_store  # type: ignore[misc, assignment]
    main()

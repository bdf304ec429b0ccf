"""`accelerate launch`, with the ranks' store bound to the address that it was given.

PyTorch's would listen on every interface, and it lets anyone in.
"""

import socket
from typing import Any

from accelerate.commands.launch import main
from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous


def _bound_store(host: str, port: int, world_size: int, is_master: bool, *more: Any, **options: Any) -> TCPStore:
    if is_master:
        options["master_listen_fd"] = socket.create_server((host, port), backlog=4096).detach()
    return TCPStore(host, port, world_size, is_master, *more, **options)


if __name__ == "__main__":
    static_tcp_rendezvous.TCPStore = _bound_store  # type: ignore[misc, assignment]
    main()

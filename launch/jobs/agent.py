"""`accelerate launch`, with a rendezvous of our own, which makes two changes to PyTorch's agent.

Its store would listen on every interface, and lets anyone in. And it would kill the ranks 30 s after a SIGTERM,
in the middle of the save that the signal asks for; the job ends them itself.
"""

import os
import signal
import socket
from argparse import Namespace
from datetime import timedelta
from functools import partial
from pathlib import Path

from accelerate.commands.launch import launch_command, launch_command_parser
from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousParameters, rendezvous_handler_registry
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

# Given so that the user's own default Accelerate config is not read.
_ACCELERATE_CONFIG = Path(__file__).with_name("accelerate.yaml")
_BACKEND = "widthwise"
_WAIT_SECONDS = 900  # for the other nodes' agents, as in torchrun


class _Rendezvous(StaticTCPRendezvous):
    def __init__(self, address: str, args: Namespace, parameters: RendezvousParameters) -> None:
        node, port = args.machine_rank, args.main_process_port
        if node == 0:
            listener = socket.create_server((address, port if args.num_machines > 1 else 0), backlog=4096)
            port = listener.getsockname()[1]
            # The stores of one process share their server, so the one that torch makes later uses this socket.
            options = {"multi_tenant": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
            self._server = TCPStore(address, port, None, True, timedelta(seconds=_WAIT_SECONDS), **options)  # type: ignore[arg-type]
        super().__init__(address, port, node, args.num_machines, parameters.run_id, _WAIT_SECONDS)

    def get_backend(self) -> str:
        return _BACKEND

    def next_rendezvous(self) -> RendezvousInfo:
        # torchrun's --signals-to-handle, which Accelerate does not pass on. It is read as the ranks start.
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGINT,SIGQUIT"
        signal.signal(signal.SIGTERM, lambda *_: None)
        return super().next_rendezvous()


def _main() -> None:
    args = launch_command_parser().parse_args()
    args.config_file = args.config_file or str(_ACCELERATE_CONFIG)
    args.rdzv_backend = _BACKEND
    rendezvous_handler_registry.register(_BACKEND, partial(_Rendezvous, args.main_process_ip or "127.0.0.1", args))
    launch_command(args)


if __name__ == "__main__":
    _main()

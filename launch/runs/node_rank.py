"""Which node this is, by the variables that schedulers set."""

import os
from typing import NamedTuple

from ...trainer.errors import UserError

# Each scheduler's variable for the node's rank, and any for the number of nodes. The first that is set counts.
_VARIABLES = {
    "NODE_RANK": "NNODES",  # as scripts around torchrun name them
    "PET_NODE_RANK": "PET_NNODES",  # Kubeflow
    "JOB_COMPLETION_INDEX": None,  # a Kubernetes Indexed Job
    "SKYPILOT_NODE_RANK": "SKYPILOT_NUM_NODES",
    "AWS_BATCH_JOB_NODE_INDEX": "AWS_BATCH_JOB_NUM_NODES",
    "GROUP_RANK": "GROUP_WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "SLURM_NODEID": "SLURM_NNODES",
    "PMI_RANK": "PMI_SIZE",
    "RANK": "WORLD_SIZE",
}
_COPIES_ON_THIS_NODE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


class Place(NamedTuple):
    rank: int
    nodes: int


def _number(name: str | None) -> int | None:
    value = os.environ.get(name or "", "").strip()
    if value and not (value.isascii() and value.isdecimal() and len(value) < 10):
        raise UserError(f"the variable {name} is {value[:40]!r}, and should be a whole number")
    return int(value) if value else None


def place_of_this_node(rank: int | None, nodes: int | None) -> Place:
    """`rank` and `nodes` are the user's own, if they have set them."""
    for name in _COPIES_ON_THIS_NODE:
        if (_number(name) or 1) > 1:
            raise UserError(f"{name} is {_number(name)}; run this command once on each node, since it starts the ranks")

    variable = next((name for name in _VARIABLES if _number(name) is not None), None)
    if nodes is None:
        nodes = _number(_VARIABLES.get(variable or "")) or _number("NNODES") or 1
    source = "launch.node_rank"
    if rank is None and variable:
        rank, source = _number(variable), variable
    if rank is None and nodes > 1:
        raise UserError(
            f"which of the {nodes} nodes is this? Give launch.node_rank, or set one of {', '.join(_VARIABLES)}"
        )
    if (rank or 0) >= nodes:
        raise UserError(f"{source} is {rank}, which must be under the number of nodes, {nodes}; set launch.nodes")
    return Place(rank or 0, nodes)

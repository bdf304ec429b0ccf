"""How work is spread over the ranks at run time: the process groups, FSDP2 and context parallelism."""

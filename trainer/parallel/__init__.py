"""How work is spread over the ranks: FSDP2, micro-batches, memory and the hardware."""

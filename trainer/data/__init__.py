"""Sources -> token shards -> (seed, cursor) -> one rank's batch."""

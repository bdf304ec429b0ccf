"""From token shards to one rank's batches, under a mixture of sources that may change."""

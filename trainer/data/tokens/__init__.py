"""From documents to cached token shards, and from those to training and validation splits."""

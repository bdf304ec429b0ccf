"""The token cache: the shards' format, their folders and locks, and who uses them."""

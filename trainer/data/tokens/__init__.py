"""From documents to cached token shards, and from those to training and validation splits.

prepare.py    start here: `prepare` opens the sources, gets their shards, and returns the `Corpus`
restore.py    finds a saved run's shards again, and remakes those that are gone
held_out.py   which tokens validate, if data.val names no others
findings.py   warnings about the data, such as copies, padding and lost characters
encode/       tokenizes a source into shards
chats/        renders conversations, marks their scored tokens, and packs them into sequences
cache/        the shards' format, their folders and locks, and the checks on them
"""

"""Tokenizing a source into shards, or indexing one that is tokenized already."""

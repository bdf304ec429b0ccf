"""Tokenizing a source into shards, or indexing one that is tokenized already. From the outside in:

source_shards.py   each source's folder of shards, whether it holds text, conversations or token files
building.py        shares a source's parts among jobs, joins them, and repairs them
encoding.py        one pass that writes shards, and that goes on where it was if it is killed
pipeline.py        feeds that pass: reads documents, and tokenizes them in batches on other threads
cutting.py         cuts a long document into pieces without changing its ids
budgets.py         lets a source that is read up to a budget of tokens reuse what another budget cached
in_place.py        writes a manifest for other trainers' token files
bpe.py             trains a tokenizer on the sources
"""

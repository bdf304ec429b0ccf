"""From a user's files to one rank's batches, in three stages.

sources/   finds the files that data.train and data.val name, and reads their documents
tokens/    tokenizes the documents into cached shards, and holds some tokens out for validation
loading/   cuts the shards into sequences, and gives each rank its share of a batch
order.py   the seeded shuffle, which says which sequence a sample index means

The first two run once, before training, and leave a `Corpus` (run/corpus.py) that says where the tokens are. The third
runs in every rank. A batch is a pure function of the corpus, the seed and the cursor, so there is no loader state.
"""

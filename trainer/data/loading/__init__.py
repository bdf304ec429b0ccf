"""From token shards to one rank's batches, under a mixture of sources that may change.

batches.py   start here: `Sequences` cuts splits into sequences, and `Loader` gives the batch at a cursor
mixture.py   `Order` says which sequence each sample is, when the mixture changes or a branch goes on from its parent
phases.py    plans a corpus's mixtures, and carries each source's position into a branch
unread.py    what a parent left unread of a source, for a branch at another context length

A sample is one sequence's place in the run, and the cursor is the index of a batch's first sample.
"""

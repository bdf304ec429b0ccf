"""Finding the files that data.train and data.val name, and reading their documents.

find.py           a config's sources, and the files that each one's path, glob or URL names
selection.py      which of a folder's files are the corpus
split_names.py    which split a file belongs to, by its name
dataset_card.py   which split a file belongs to, by the README of a hub repository
inputs.py         `Input`: a source with its files, their hashes, and the parts that are tokenized separately
readers/          a file of any format to its documents
storage.py        the bytes of a file, on a disk or in object storage
"""

"""Files in each format to their documents. Start at documents.py, which chooses the reader.

The readers:
text.py            plain text; also what a file's name says it is, and the decompressing and decoding under all formats
json_files.py      JSON and JSON Lines, with json_scanner.py to walk a large JSON file
csv_files.py       CSV and TSV
tables.py          Parquet, Arrow, and the hub's data sets
token_files.py     the headers of other trainers' token files

What the readers of tables share:
columns.py         which column holds the text
rows.py            a row to its document: text, token ids or a conversation
conversations.py   a row of messages, or of a prompt and its completion, to a `Conversation`

The JSON and CSV loaders of `datasets` are not used: they turn 007 into 7, NA into null and a date into a timestamp.
"""

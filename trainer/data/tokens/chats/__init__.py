"""Conversations, for fine-tuning: from messages to sequences in which only the answers are scored.

templates.py   finds and compiles the Jinja template that turns messages into text
marking.py     `ChatTokenizer` renders and tokenizes a conversation, and marks its scored tokens
packing.py     packs whole conversations into sequences of one length
"""

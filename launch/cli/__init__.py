"""The commands. table.py declares each once, and shell.py and python.py offer them.

The other modules hold each command's handler, which calls its work and words the result. They are grouped by what they
import, so that a command loads only what it needs.
"""

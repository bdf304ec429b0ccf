"""The commands: one table, from which come both the `widthwise` program and the Python functions."""

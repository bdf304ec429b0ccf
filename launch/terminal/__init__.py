"""Text for the terminal: `output` does all the printing, and `table` aligns columns."""

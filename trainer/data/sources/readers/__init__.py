"""Files in each format to the text of their documents."""

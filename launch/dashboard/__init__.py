"""All runs and studies at a glance: as a web page, served live or saved as a report, and as a table in the terminal."""

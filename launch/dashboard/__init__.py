"""The web page of all runs and studies, served live or saved as a report."""

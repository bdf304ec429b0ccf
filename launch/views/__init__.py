"""Showing one run as it trains: in the terminal, as charts, and in W&B."""

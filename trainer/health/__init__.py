"""Is the run well, and what to do if not: numbers in, decisions out."""

"""Conversations: their templates, which tokens are scored, and packing them into sequences."""

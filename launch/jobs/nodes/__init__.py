"""A job on several nodes: how they find each other and keep in step."""

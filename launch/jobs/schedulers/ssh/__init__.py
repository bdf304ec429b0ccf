"""A job on a list of hosts, whose nodes are started through the user's own ssh."""

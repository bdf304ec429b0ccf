"""A job's side of the checks in trainer/checks: launching them, remembering them, and acting on a node that fails."""

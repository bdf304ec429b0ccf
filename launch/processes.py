"""Child processes that a scheduler's signals do not end."""


def deaf_to(*signals: str) -> list[str]:
    """A prefix for a command. Slurm may signal every process of a job, and only the job should act on that."""
    return ["sh", "-c", f'trap "" {" ".join(signals)}; exec "$@"', "sh"]

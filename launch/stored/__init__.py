"""Finding and reading what commands have stored: runs, their checkpoints and their past, and studies."""

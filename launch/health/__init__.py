"""One judgement of a run's health, for the terminal, the dashboard, W&B and studies. It reads only the run folder."""

"""Where a job runs, and how it is found, followed and stopped."""

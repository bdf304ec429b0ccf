"""The run folder and the files in it, and the profiler."""

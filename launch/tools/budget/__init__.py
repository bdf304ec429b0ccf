"""From a budget to a run's settings, by arithmetic. `plan` stops there, and `auto` adds what its studies find."""

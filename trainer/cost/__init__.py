"""What a config costs in memory, traffic and time, and the settings that make it fastest. Imports no torch."""

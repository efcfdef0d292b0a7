"""The machine's own sensors. Each is found by name and probed call by call."""

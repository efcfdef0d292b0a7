"""Closed-loop success on the simulator, through a real daemon, in simulated time."""

"""The bundle: the one thing that the daemon serves."""

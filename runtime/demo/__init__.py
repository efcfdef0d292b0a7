"""The demo: a daemon, the real client and controller, and a robot that is simulated or recorded."""

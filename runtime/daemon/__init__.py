"""The daemon as a process: its life, its health, its flight recorder, and its place under systemd."""

"""Living under systemd: its notifications, its journal and the unit."""

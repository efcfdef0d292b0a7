"""What the daemon speaks: its sockets, who may connect to them, and its answer to each message."""

"""The daemon's I/O thread: its life, its sockets, and its answer to each message."""

"""What commands measure on a running daemon: latency and energy."""

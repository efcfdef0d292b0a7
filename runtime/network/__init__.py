"""Who may connect to the daemon, and how much of it each may take."""

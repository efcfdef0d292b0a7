"""What each kind of model returns to a client."""

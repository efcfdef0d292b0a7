"""The models in service, a thread for each, and whose step runs next on each device."""

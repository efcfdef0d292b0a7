"""From a request to its reply: the models in service, their threads, and whose turn it is."""

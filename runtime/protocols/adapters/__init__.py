"""Other servers' protocols, in front of the same scheduler and limits. docs/clients.md is their manual."""

"""The systemd unit, its user and a commented configuration, shipped as package data."""

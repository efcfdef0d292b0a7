"""The systemd unit, shipped as package data."""

"""Masks from frames."""

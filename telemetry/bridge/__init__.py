"""Whole-device power from the signals that are always there, fitted once against a meter."""

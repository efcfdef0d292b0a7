"""Judging a bundle against reference answers."""

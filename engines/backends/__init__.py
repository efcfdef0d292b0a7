"""Backends run graphs, and know no kind of model. One that is asked for by name is never swapped for another."""

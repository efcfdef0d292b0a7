"""A simulated arm on Meta-World's scenes. Only `tasks` and `graphics` import without the `sim` extra."""

"""The kinds of model: what each reads and gives, its operations, its made-up cases and its measures of error."""

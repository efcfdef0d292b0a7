"""Flight recordings: their format, and reading them. docs/recording.md is the specification."""

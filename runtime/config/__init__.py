"""The daemon's settings: from one TOML file, then the environment, then flags. docs/serving.md lists them."""

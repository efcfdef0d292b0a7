"""The flight recorder, which writes what engines/recording reads."""

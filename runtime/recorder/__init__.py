"""The flight recorder, which writes what engines/verify/recording reads."""

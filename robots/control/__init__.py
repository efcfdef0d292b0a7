"""Chunked control. Only Controller, Link, SurpriseMonitor and `paced` touch threads and clocks."""

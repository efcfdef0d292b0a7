"""What can go wrong with a user's telemetry files. Every message names the cause and the fix."""


class TelemetryError(Exception):
    """Base of the errors below."""


class MeterLogError(TelemetryError):
    """A meter's log cannot be read, or could mean several things."""


class CalibrationError(TelemetryError):
    """A calibration run or profile cannot be made or used."""

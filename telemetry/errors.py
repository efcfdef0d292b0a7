"""What can go wrong with a user's telemetry files. Every message names the cause and the fix."""


class TelemetryError(Exception):
    """The base of the errors below."""


class MeterLogError(TelemetryError):
    """The error for a meter's log that cannot be read, or could mean several things."""


class CalibrationError(TelemetryError):
    """The error for a calibration run or profile that cannot be made or used."""

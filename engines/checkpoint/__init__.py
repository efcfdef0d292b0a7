"""Reading what LeRobot saves."""

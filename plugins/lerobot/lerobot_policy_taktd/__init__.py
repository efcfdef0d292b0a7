"""LeRobot's policy type `taktd`, whose actions come from a daemon. LeRobot finds the modules by their names."""

from lerobot_policy_taktd.configuration_taktd import TaktdConfig

__all__ = ["TaktdConfig"]

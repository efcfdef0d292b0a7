"""A robot's limits from a built-in profile, a TOML profile or a URDF."""

from taktd.robots.profiles.profile import built_in_names, load_limits
from taktd.robots.profiles.urdf import read_urdf

__all__ = ["built_in_names", "load_limits", "read_urdf"]

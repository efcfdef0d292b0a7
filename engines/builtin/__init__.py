"""The models that ship with taktd, as ordinary bundles. CARD.md says what they are and are not."""

from pathlib import Path

_FOLDER = Path(__file__).parent

SIM_POLICY = {"fp32": _FOLDER / "sim-policy", "int8": _FOLDER / "sim-policy-int8"}
"""By precision."""
SIM_CALIBRATION = _FOLDER / "sim-calibration"
"""Observations from its training data, for making the other precisions."""
SIM_SEGMENTER = _FOLDER / "sim-segmenter"
SIM_WORLD = _FOLDER / "sim-world"
SERVED_BY_DEFAULT = [SIM_POLICY["fp32"], SIM_SEGMENTER, SIM_WORLD]

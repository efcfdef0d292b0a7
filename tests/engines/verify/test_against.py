"""`--against` where there is no LeRobot, and what is said without it. tests/tools/test_against.py has LeRobot."""

import json
import sys

import pytest

from support import assert_refused, taktd
from taktd.engines.builtin import SIM_POLICY, SIM_WORLD

CAVEAT = "compare taktd only with itself"


def test_c13_without_lerobot_the_output_says_what_was_not_compared(checkpoint, fp32_bundle, tmp_path):
    converted = taktd("convert", checkpoint, tmp_path / "bundle", "--for", "cpu").stdout
    for text in (converted, taktd("verify", tmp_path / "bundle").stdout):
        assert CAVEAT in text and "--against CHECKPOINT" in text
    assert CAVEAT in json.loads(taktd("verify", tmp_path / "bundle", "--json").stdout)["not_compared"]
    for answered_by_others in (fp32_bundle, SIM_POLICY["fp32"]):
        assert json.loads(taktd("verify", answered_by_others, "--json").stdout)["not_compared"] is None


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ([], [sys.executable, "cannot import lerobot", "--lerobot-python PATH"]),
        (["--lerobot-python", "/no/such/python"], ["cannot run /no/such/python", "bin/python"]),
        (["--lerobot-python", "/bin/false"], ["ended without an answer", "Check that it is a Python"]),
        (["--reference", "BUNDLE"], ["both give the answers"]),
    ],
)
def test_a_python_without_lerobot_is_named_and_nothing_is_written(
    checkpoint, fp32_bundle, tmp_path, arguments, phrases
):
    arguments = ["--against", checkpoint, *(fp32_bundle if each == "BUNDLE" else each for each in arguments)]
    assert_refused(taktd("convert", checkpoint, tmp_path / "bundle", *arguments), *phrases)
    assert list(tmp_path.iterdir()) == [checkpoint]
    assert_refused(taktd("verify", fp32_bundle, *arguments), *phrases)


def test_it_is_for_policies_and_its_python_needs_it():
    assert_refused(taktd("verify", SIM_WORLD, "--against", "x"), "--against is for a LeRobot policy")
    assert_refused(taktd("verify", SIM_WORLD, "--lerobot-python", sys.executable), "goes with --against")

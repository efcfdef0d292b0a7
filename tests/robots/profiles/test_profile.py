import codecs
import json
import math
import os

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from taktd.robots import RequestError
from taktd.robots.limits import Joint
from taktd.robots.profiles import built_in_names, load_limits

HEAD = "format_version = 1\n"
ELBOW = HEAD + '[[joints]]\nname = "elbow"\n'
SO_ARM = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "arm.toml"


def column(profile, field):
    return [getattr(joint, field) for joint in load_limits(profile).joints]


def refused(source):
    with pytest.raises(RequestError) as caught:
        load_limits(source)
    assert caught.value.code == "invalid_argument"
    return str(caught.value)


@pytest.mark.parametrize("name", built_in_names())
def test_every_built_in_profile_ends_in_a_gripper(name):
    assert column(name, "gripper")[-1] is True


@pytest.mark.parametrize(
    ("name", "travel"),
    [("so100", [4, 3.5, 3.14158, 3.7, 6.28316]), ("so101", [3.83972, 3.49066, 3.38, 3.31612, None])],
)
def test_so_arms_centre_the_urdf_travel_in_degrees(name, travel):
    half = [radians and math.degrees(radians) / 2 for radians in travel]
    assert [load_limits(name).index(f"{joint}.pos") for joint in SO_ARM] == list(range(6))
    assert column(name, "high") == pytest.approx([*half, 100], abs=0.1)
    assert column(name, "low") == pytest.approx([*(end and -end for end in half), 0], abs=0.1)
    assert column(name, "max_speed") == pytest.approx([60 / 0.222] * 5 + [None], abs=0.5)


@pytest.mark.parametrize(
    ("name", "field", "degrees"),
    [
        ("aloha", "low", [-180, -106, -101, -180, -107, -180, None] * 2),
        ("aloha", "high", [180, 72, 92, 180, 128, 180, None] * 2),
        ("aloha", "max_speed", ([180] * 6 + [None]) * 2),
        ("ur10e", "low", [-360, -360, -180, -360, -360, -360, None]),
        ("ur10e", "high", [360, 360, 180, 360, 360, 360, None]),
        ("ur10e", "max_speed", [120, 120, 180, 180, 180, 180, None]),
        ("franka", "low", [-166, -101, -166, -176, -166, -1, -166, None]),
        ("franka", "high", [166, 101, 166, -4, 166, 215, 166, None]),
        ("fr3v2_1", "low", [-166.2, -105.2, -166.2, -176.3, -164.8, 25.2, -174.8, None]),
        ("fr3v2_1", "high", [166.2, 105.2, 166.2, -6.7, 164.8, 264.8, 174.8, None]),
    ],
)
def test_makers_figures_are_in_radians(name, field, degrees):
    assert column(name, field) == pytest.approx([angle and math.radians(angle) for angle in degrees], abs=1.5e-4)


def test_the_simulated_hand_moves_1_cm_a_step():
    assert column("sim", "max_speed") == [0.01 * 80] * 3 + [math.inf]


def test_aliases_match_only_names_that_mean_one_thing():
    assert load_limits("ur10e").index("wrist_1_joint.pos") == 3
    assert load_limits("franka").index("fer_joint4") == 3
    assert load_limits("aloha").index("right_waist") == 7
    for name in built_in_names():
        for unclear in ("joint1", "joint_1", "motor_1", "1", "main_shoulder_pan"):
            assert load_limits(name).index(unclear) is None


@pytest.mark.parametrize("source", ["so-101", "", "arm.yaml", "../profiles/sim"])
def test_an_unknown_name_lists_the_built_in_ones(source):
    assert "aloha, fr3v2_1, franka, sim, so100, so101, ur10e" in refused(source)


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (b"", "utf-16-le"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_files_saved_on_windows(tmp_path, mark, encoding):
    path = tmp_path / "ARM.TOML"
    path.write_bytes(mark + (ELBOW + 'aliases = ["épaule"]\nlow = -1\n').replace("\n", "\r\n").encode(encoding))
    assert load_limits(path).joints == [Joint("elbow", low=-1, aliases=("épaule",))]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "format_version is missing"),
        ("format_version = 2\nnew_key = 1", "upgrade taktd"),
        ("format_version = true", "whole number"),
        (HEAD, "[[joints]] table"),
        (HEAD + '[joints]\nname = "elbow"', "double brackets"),
        (HEAD + "[[joint]]", "Did you mean 'joints'?"),
        (HEAD + "max_speed = 1", "below a [[joints]]"),
        (HEAD + "[[joints]]\nlow = 1", "number 1: expected a name"),
        (HEAD + 'angles = "degrees"', "only a URDF's"),
        (HEAD + 'urdf = "arm.urdf"', 'angles = "degrees" or "radians"'),
        (HEAD + "urdf = 3", "urdf: expected text"),
        (HEAD + "a = " + "[" * 5000, "not valid TOML"),
        (ELBOW + "hihg = 1", "Did you mean 'high'?"),
        (ELBOW + "max_velocity = 1", "Did you mean 'max_speed'?"),
        (ELBOW + "zzz = 1", "The keys are name, low"),
        (ELBOW + 'urdf = "arm.urdf"', "above the first [[joints]]"),
        (ELBOW + "low = 1,5", "line 4"),
        (ELBOW + "low =\xa01", "non-breaking spaces"),
        (ELBOW + 'low = "1.5"', "low: expected a number"),
        (ELBOW + "low = nan", "low: expected a number"),
        (ELBOW + "low = 1" + "0" * 400, "too large"),
        (ELBOW + "low = 2\nhigh = 1", "at most high"),
        (ELBOW + "max_speed = 0", "above 0"),
        (ELBOW + 'aliases = "knee"', "aliases: expected a list"),
        (ELBOW + "aliases = [1]", "aliases as text"),
        (ELBOW + '[[joints]]\nname = "elbow.pos"', "used twice"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_mistake_is_named_with_its_file(path, text, words):
    path.write_text(text)
    message = refused(path)
    assert message.startswith(f"{path}: ") and words in message


def test_what_cannot_be_read(path, tmp_path):
    assert "No such file" in refused(path)
    assert "cannot be read" in refused("a\0.toml")
    assert "name of a profile" in refused(None)
    os.mkfifo(tmp_path / "pipe.toml")
    assert "not a file" in refused(tmp_path / "pipe.toml")
    path.write_bytes((HEAD + "# 90°").encode("cp1252"))
    assert "line 2 is not UTF-8" in refused(path)
    os.truncate(path, 2**32)
    assert "limit of 256 KiB" in refused(path)


@st.composite
def tables(draw):
    low, high = sorted(draw(st.lists(st.floats(-1e9, 1e9), min_size=2, max_size=2)))
    rate = st.floats(min_value=0, exclude_min=True)
    fields = {"low": st.just(low), "high": st.just(high), "max_speed": rate, "max_acceleration": rate}
    name = st.text("abcé_/ #\"\\'=", min_size=1).filter(str.strip)
    return draw(st.fixed_dictionaries({"name": name}, optional={**fields, "gripper": st.booleans()}))


@seed(0)
@given(st.lists(tables(), min_size=1, max_size=4, unique_by=lambda table: table["name"]))
def test_what_is_written_is_read_back(tmp_path_factory, written):
    lines = [HEAD]
    for table in written:
        lines += ["[[joints]]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    path = tmp_path_factory.getbasetemp() / "round_trip.toml"
    path.write_text("\n".join(lines).replace("Infinity", "inf"))
    assert load_limits(path).joints == [Joint(**table) for table in written]


@pytest.mark.parametrize("value", ["0", "-1", "inf", '"fast"', "true", "1" + "0" * 400])
def test_a_command_timeout_is_kept_through_a_selection_and_must_be_seconds(tmp_path, value):
    assert load_limits("sim").select(["z"]).command_timeout_s == 1 / 80
    path = tmp_path / "arm.toml"
    path.write_text(f'format_version = 1\ncommand_timeout_s = {value}\n[[joints]]\nname = "pan"\n')
    with pytest.raises(RequestError, match=r"arm\.toml.*command_timeout_s"):
        load_limits(path)

import math
import os

import pytest

from taktd.robots import RequestError
from taktd.robots.limits import Joint
from taktd.robots.profiles import load_limits, read_urdf

LIMIT = '<limit lower="-1" upper="2" velocity="3" effort="10"/>'
EXPORTED = '<limit lower="0" upper="0" velocity="0" effort="0"/>'


def joint(name="elbow", kind="revolute", inside=LIMIT):
    return f'<joint name="{name}" type="{kind}"><parent link="a"/><child link="b"/>{inside}</joint>'


def robot(*parts):
    return "\n".join(['<robot name="arm">', *parts, "</robot>"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "arm.urdf"


@pytest.fixture
def linked(path, tmp_path):
    def load(urdf, tables, angles="radians"):
        path.write_text(urdf)
        profile = tmp_path / "profiles" / "arm.toml"
        profile.parent.mkdir(exist_ok=True)
        profile.write_text(f"format_version = 1\nurdf = '..\\arm.urdf'\nangles = '{angles}'\n{tables}")
        return load_limits(profile).joints

    return load


def test_movable_joints_come_in_file_order(path):
    path.write_text(
        robot(
            joint("wrist", "continuous"),
            joint("mount", "fixed", ""),
            joint("finger", inside=LIMIT + '<mimic joint="rail"/>'),
            f"<!-- {joint('old')} -->",
            '<transmission name="t"><joint name="rail"/></transmission>',
            '<ros2_control name="c"><joint name="other"/></ros2_control>',
            joint("rail", "prismatic"),
        )
    )
    assert load_limits(path).joints == [Joint("wrist", -math.inf, math.inf, 3), Joint("rail", -1, 2, 3)]


def test_degrees_convert_only_what_rotates(path):
    path.write_text(robot(joint(), joint("wrist", "continuous"), joint("rail", "prismatic")))
    elbow, wrist, rail = read_urdf(path, degrees=True).joints
    assert (elbow.low, elbow.high, elbow.max_speed) == pytest.approx((-57.29578, 114.59156, 171.88734))
    assert wrist.max_speed == pytest.approx(171.88734)
    assert rail == Joint("rail", -1, 2, 3)


@pytest.mark.parametrize(
    ("inside", "expected"),
    [
        (LIMIT + '<safety_controller soft_lower_limit="-0.5" soft_upper_limit="9" k_velocity="1"/>', (-0.5, 2, 3)),
        (LIMIT + '<safety_controller soft_lower_limit="-9" soft_upper_limit="1.5" k_velocity="1"/>', (-1, 1.5, 3)),
        (LIMIT + '<safety_controller k_velocity="1"/>', (-1, 2, 3)),
        ('<limit upper=" .5E1 " velocity="0"/>', (0, 5, None)),
        ('<limit lower="-1" jerk="5"/>', (-1, 0, None)),
    ],
)
def test_soft_limits_and_defaults(path, inside, expected):
    path.write_text(robot(joint(inside=inside)))
    assert read_urdf(path).joints == [Joint("elbow", *expected)]


@pytest.mark.parametrize(
    ("declared", "saved"),
    [("utf-8", "utf-8-sig"), ("utf-8", "utf-16"), ("UTF-16", "utf-8"), ("ISO-8859-1", "latin-1"), ("gbk", "gbk")],
)
def test_encodings(path, declared, saved):
    path.write_bytes(f'<?xml version="1.0" encoding="{declared}"?>\r\n{robot(joint("épaule"))}'.encode(saved))
    assert read_urdf(path).joints == [Joint("épaule", -1, 2, 3)]


def test_namespaces_need_no_declaration_and_a_comment_is_no_doctype(path):
    link = '<link name="a" drake:mass="1"><sensor:camera/></link><!-- <!DOCTYPE robot> -->'
    path.write_text(robot(link, joint("arm::elbow")).replace("<robot", '<robot xmlns="http://www.ros.org"'))
    assert read_urdf(path).joints == [Joint("arm::elbow", -1, 2, 3)]


def test_entities_that_would_fill_the_memory_are_refused(path):
    entities = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(10))
    path.write_text(f'<!DOCTYPE robot [<!ENTITY e0 "elbow">{entities}]>' + robot(joint("&e10;")))
    with pytest.raises(RequestError, match="Remove <!DOCTYPE>"):
        read_urdf(path)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (robot(joint(inside=EXPORTED)), "joint 'elbow': <limit> leaves no range"),
        (robot(joint(inside="")), "leaves no range"),
        (robot(joint(inside='<limit lower="1" upper="-1"/>')), "leaves no range"),
        (robot(joint(inside='<limit lower="-1,57" upper="2"/>')), "got '-1,57'"),
        (robot(joint(inside='<limit lower="nan" upper="2"/>')), "expected a number"),
        (robot(joint(inside='<limit Lower="-1" upper="2"/>')), "Did you mean 'lower'?"),
        (robot(joint(inside='<limit upper="2" velocity="-1"/>')), "above 0"),
        (robot(joint(inside=LIMIT * 2)), "Keep one"),
        (robot(joint(inside=LIMIT + '<safety_controller soft_lower_limit="3" soft_upper_limit="4"/>')), "soft"),
        (robot(joint(kind="floating")), "Make it fixed"),
        (robot(joint(kind="planar")), "Make it fixed"),
        (robot(joint(inside='<limit upper="${pi/2}"/>')), "Run `xacro"),
        (robot(joint("${prefix}elbow")), "Run `xacro"),
        (robot(joint(), '<xacro:include filename="hand.xacro"/>'), "this is unexpanded xacro"),
        (robot(joint(), joint()), "used twice"),
        (robot(joint(), joint("elbow.pos")), "used twice"),
        (robot(joint("")), "no name"),
        (robot(joint(kind="fixed")), "no movable"),
        ('<!DOCTYPE robot [<!ENTITY a "1">]>' + robot(joint()), "Remove <!DOCTYPE>"),
        ('<?xml version="1.0" encoding="zip"?>' + robot(joint()), "Save the file as UTF-8"),
        ("<mujoco/>", "not a URDF"),
        (robot(joint())[:-3], "line 3"),
        ("", "not valid XML"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_mistake_is_named_with_its_file(path, text, words):
    path.write_text(text)
    with pytest.raises(RequestError) as caught:
        read_urdf(path)
    assert str(caught.value).startswith(f"{path}: ") and words in str(caught.value)


def test_size_limit(path):
    path.touch()
    os.truncate(path, 2**32)
    with pytest.raises(RequestError, match="limit of 4096 KiB"):
        read_urdf(path)


def test_a_profile_orders_joints_and_takes_what_it_leaves_out(linked):
    tables = "joints = [{name = 'wrist.pos', high = 90}, {name = 'bend', aliases = ['elbow'], max_speed = 5}]"
    wrist, bend = linked(robot(joint("base", "floating"), joint(), joint("wrist")), tables, "degrees")
    assert (wrist.low, wrist.high, wrist.max_speed) == pytest.approx((-57.29578, 90, 171.88734))
    assert (bend.name, bend.high, bend.max_speed) == ("bend", pytest.approx(114.59156), 5)


def test_a_profile_without_joints_takes_them_all(linked):
    assert linked(robot(joint()), "") == [Joint("elbow", -1, 2, 3)]


def test_a_profile_repairs_an_exported_joint_and_adds_its_own(linked):
    tables = "joints = [{name = 'elbow', low = -1, high = 1}, {name = 'hand', low = 0, high = 1, max_speed = inf}]"
    assert linked(robot(joint(inside=EXPORTED)), tables) == [Joint("elbow", -1, 1), Joint("hand", 0, 1, math.inf)]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("name = 'elbwo'", "not among the movable elbow, wrist"),
        ("name = 'elbow', aliases = ['wrist']", "matches 'elbow' and 'wrist'"),
        ("name = 'elbow', low = 45", "its angles"),
    ],
)
def test_a_profile_that_does_not_fit_its_urdf(linked, table, words):
    with pytest.raises(RequestError, match=words):
        linked(robot(joint(), joint("wrist")), f"joints = [{{{table}}}]")

"""A URDF's XML, without what would need expanding: entities and xacro."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from taktd.robots.profiles.files import decode, read_bytes, refusal

UNEXPANDED = "this is unexpanded xacro. Run `xacro robot.urdf.xacro > robot.urdf` and use the result."

_MAX_BYTES = 4 * 1024 * 1024
_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]{0,80}encoding\s*=\s*["']([\w.-]{1,40})["']""")


def parse_robot(path: Path) -> tuple[Element, dict[Element, int]]:
    """The <robot>, and each joint's line. Expat is driven directly, since ElementTree keeps no line numbers."""
    data = read_bytes(path, _MAX_BYTES)
    declared = _DECLARED_ENCODING.match(data)
    encoding = declared[1].decode().lower() if declared else "utf-8"
    # A declaration that could be read as ASCII is not in UTF-16, whatever it says.
    text = decode(data, path, "utf-8" if encoding.startswith("utf") else encoding)
    parser, builder, lines = expat.ParserCreate(), TreeBuilder(), {}

    def start(tag: str, attributes: dict[str, str]) -> None:
        if tag.startswith("xacro:"):
            raise refusal(f"{path}: line {parser.CurrentLineNumber}", UNEXPANDED)
        element = builder.start(tag, attributes)
        if tag == "joint":
            lines[element] = parser.CurrentLineNumber

    def refuse_doctype(*_: object) -> None:
        raise refusal(
            f"{path}: line {parser.CurrentLineNumber}", "a DTD and its entities are not read. Remove <!DOCTYPE>."
        )

    parser.StartElementHandler, parser.EndElementHandler = start, builder.end
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        parser.Parse(text, True)
    except expat.ExpatError as cause:
        raise refusal(path, f"not valid XML: {cause}") from cause
    if (robot := builder.close()).tag != "robot":
        raise refusal(path, f"not a URDF: expected <robot> outermost, got <{robot.tag:.40}>. Export the model as URDF.")
    return robot, lines

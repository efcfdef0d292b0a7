"""A path in the settings."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, ValidationInfo


def _path(text: object, info: ValidationInfo) -> Path:
    """The context is the folder that relative paths start from."""
    if not isinstance(text, str | Path) or not str(text):
        raise ValueError("expected a path in quotes")
    if re.search(r"[\x00-\x1f]", str(text)):
        raise ValueError("a path cannot hold a control character; write / where Windows has \\")
    path = Path(info.context or "", os.path.expanduser(text))  # noqa: PTH111  (it does not raise for an unknown user)
    return path if os.path.lexists(path) else Path(str(path).replace("\\", "/"))


GivenPath = Annotated[Path, BeforeValidator(_path)]

"""The README and docs/, as pages and their blocks of code."""

import re

from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "engines/builtin/CARD.md"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def lines_of(block):
    return block.replace("\\\n", " ").splitlines()

"""The code blocks of a page of the manual."""

import re
from collections.abc import Mapping

from .support import ROOT

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def substitute(text: str, names: Mapping[str, object]) -> str:
    """Replaces whole words, in one pass, and the longest where several begin at one place."""
    if not names:
        return text
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)(?:{choices})(?!\w)", lambda found: str(names[found[0]]), text)


class Page:
    def __init__(self, path: str) -> None:
        """`path` is from the top of the repository."""
        self.path = path
        self.text = (ROOT / path).read_text()
        self._blocks: list[tuple[str, str]] = _BLOCK.findall(self.text)
        # The blocks that nobody has asked for yet.
        self.unread = {code for _, code in self._blocks}

    def block(self, language: str, holding: str = "") -> str:
        """The one block in this language that holds this text."""
        found = [code for kind, code in self._blocks if kind == language and holding in code]
        assert len(found) == 1, f"{self.path} has {len(found)} {language} blocks that hold {holding!r}"
        self.unread.discard(found[0])
        return found[0]

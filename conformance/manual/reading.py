"""A page's code blocks, and the commands in them."""

import re
from dataclasses import dataclass


@dataclass
class Command:
    text: str
    shown: str = ""  # what the page says that it prints

    def printed(self, output):
        """On the page, `...` stands for anything, and so does an id or a time."""
        parts = re.split(r"\.\.\.|[0-9a-f]{20,}|\d{4}-[\d-]+T[\d:.]+Z", self.shown.strip())
        return re.fullmatch(".*".join(map(re.escape, parts)), output.strip(), re.DOTALL)


def blocks(page, *languages):
    found = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())
    return [(language, text) for language, text in found if language in languages]


def commands(page):
    listed = []
    for language, text in blocks(page, "sh", "console"):
        for line in text.replace("\\\n", "").splitlines():
            if language == "sh" or line.startswith("$ "):
                listed.append(Command(re.sub(r"^\$ | +# .*", "", line)))
            else:
                listed[-1].shown += line + "\n"
    return listed

"""Cortex's globs. Callers write them, so matching takes time in step with their length."""

import re

from cortex.lib.wording import quote

MAX_LENGTH = 256
_TOKEN = re.compile(r"\*\*+|[*?]|\[!?\]?[^]]*\]|\{[^{}]*\}|\\.|[^*?[{\\]+", re.DOTALL)


class Glob:
    """`*` and `?` stop at a slash, and `**` does not. It also has [a-z], [!a-z] and {a,b}."""

    def __init__(self, pattern: str) -> None:
        """Raises ValueError."""
        self._tokens: list[str] = _TOKEN.findall(pattern[:MAX_LENGTH])
        if "".join(self._tokens) != pattern:
            raise ValueError(f"{quote(pattern)} is no glob of up to {MAX_LENGTH} characters")
        self._choices = {
            token: list(map(Glob, token[1:-1].split(",")))
            for token in self._tokens
            if token[0] == "{"
        }

    def matches(self, text: str) -> bool:
        return len(text) in self._ends(text, {0})

    def _ends(self, text: str, places: set[int]) -> set[int]:
        """Where it may end, if it starts at any of those places."""
        for token in self._tokens:
            if not places:
                break
            if token[0] == "{":
                places = {at for each in self._choices[token] for at in each._ends(text, places)}
            else:
                places = _after(token, text, places)
        return places


def _after(token: str, text: str, places: set[int]) -> set[int]:
    if token.startswith("**"):
        return set(range(min(places), len(text) + 1))
    if token == "*":
        reached = set(places)
        for at in range(min(places), len(text)):
            if at in reached and text[at] != "/":
                reached.add(at + 1)
        return reached
    if token == "?" or token[0] == "[":
        return {at + 1 for at in places if at < len(text) and _admits(token, text[at])}
    word = token.removeprefix("\\")
    return {at + len(word) for at in places if text.startswith(word, at)}


def _admits(token: str, letter: str) -> bool:
    if token == "?":
        return letter != "/"
    ranges = re.findall(r"(.)(?:-(.))?", token[1:-1].removeprefix("!"), re.DOTALL)
    return any(low <= letter <= (high or low) for low, high in ranges) != (token[1] == "!")

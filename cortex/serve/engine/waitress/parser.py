"""Waitress's parser, and the headers that it would lose."""

import re

from waitress.parser import HTTPRequestParser, ParsingError

_UNDERSCORED_HEADER = re.compile(rb"\r\n([^\s:_]*_[^\s:]*):([^\r]*)")


class Parser(HTTPRequestParser):
    """Waitress drops a header with "_" in its name, which WSGI would confuse with "-"."""

    underscored: dict[str, str] | None = None

    def parse_header(self, header_plus: bytes) -> None:
        try:
            super().parse_header(header_plus)
        except ValueError:
            raise ParsingError("the URL or Content-Length cannot be read") from None
        if b"_" in header_plus:
            self.underscored = {
                name.decode("latin-1").lower(): value.strip(b" \t").decode("latin-1")
                for name, value in _UNDERSCORED_HEADER.findall(header_plus)
            }

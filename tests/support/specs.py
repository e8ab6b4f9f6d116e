"""Loads a spec from text, so that tests of configuration need not know how that is done."""

import textwrap

import pytest

from cortex.config.target import Target
from cortex.lib.document import Document
from cortex.lib.errors import SpecError


def read(text, api=None, folder="/project", source="cortex.yaml", **environ):
    """Return the spec of a file with this text or these bytes, under these variables."""
    data = text if isinstance(text, bytes) else textwrap.dedent(text).encode()
    return Target(Document.parse(source, data), folder, None, True).spec(environ, api)


def error_of(text, **options):
    """Return the message with which `read` refuses the file."""
    with pytest.raises(SpecError) as caught:
        read(text, **options)
    return str(caught.value)

"""What an engine and the app tell each other, beyond WSGI."""

# In the environ: the request's Head, with its ticket.
HEAD = "cortex.head"
# And the headers with "_" in their names, by those names in lower case.
UNDERSCORED = "cortex.underscored_headers"


class StreamBroken(Exception):
    """A status has been sent, so all that an engine can do is to close the connection."""

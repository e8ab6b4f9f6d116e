"""The transports: each reads requests from sockets, and gives them to the dispatcher."""

"""The network servers: each reads requests from sockets, and passes them to the dispatcher."""

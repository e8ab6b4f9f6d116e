"""The event-loop engine: granian speaks HTTP, and a waiting request is a future."""

"""Protocol buffer messages, in a descriptor pool of our own."""

"""Queues of messages that outlast their senders and receivers."""

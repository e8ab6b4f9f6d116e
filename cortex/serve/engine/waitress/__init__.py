"""Runs the app on Waitress. All that leans on Waitress's internals is in this package.

Its parser, buffers and tasks are used as they are. Its server is not: that looks at every
connection on each turn, and queues a request before anything can refuse it.
"""

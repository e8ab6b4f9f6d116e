"""Loads and runs models, and holds the clients through which predictors call them.

`runtimes.py` has the table of the kinds of model. Each kind's code is a file beside it.
"""

"""Runs projects that were written for other servers: Cortex, Seldon, MLServer, TF Serving, OVMS.

The layers below this one reach it only through `cortex.config.plugins`.
"""

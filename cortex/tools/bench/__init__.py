"""The load test behind `cortex bench`. It talks to a server only through HTTP."""

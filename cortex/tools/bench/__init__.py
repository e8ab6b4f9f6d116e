"""The load test behind `cortex bench`. It knows a server only through HTTP."""

"""Holds `log` and `exceptions`, the only parts of Cortex's runtime meant for predictors."""

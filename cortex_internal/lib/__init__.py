"""Only `log` and `exceptions`: the rest of Cortex's runtime was not for predictors."""

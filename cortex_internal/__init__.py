"""What predictors import from Cortex 0.26 and later."""

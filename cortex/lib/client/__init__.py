"""The clients through which predictors run models."""

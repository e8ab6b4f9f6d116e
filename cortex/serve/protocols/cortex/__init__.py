"""`/predict`: our own protocol, and Cortex's."""

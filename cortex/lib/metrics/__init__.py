"""What is reported about each prediction."""

"""Models that change while they serve: the keeper decides, and each worker follows."""

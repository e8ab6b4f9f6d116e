"""From input files to batches of rows, in flat memory."""

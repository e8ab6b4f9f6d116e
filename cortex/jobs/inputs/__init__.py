"""Reads a job's input files: JSON, CSV or Parquet, local or in S3, always as a stream.

`listing` finds the files, `reader` cuts them into batches, and `rows` decodes a batch in a runner.
What cannot be detected for sure stops the job, with an error that names the flag to give.
"""

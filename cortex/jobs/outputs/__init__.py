"""Joins a job's lines of results into one table, for `--format csv` and `--format parquet`.

`chunks` reads the lines by columns, and `tables` writes them. For Parquet, `arrow_values` chooses
each column's type, and `kept` saves what the input says about the types of the kept columns.
"""

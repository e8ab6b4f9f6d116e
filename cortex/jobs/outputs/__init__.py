"""Joins a job's lines of results into one table, for `--format csv` and `--format parquet`.

`chunks` reads the lines by columns, with `uniform` as a shortcut, and `tables` writes them. For
Parquet, `arrow_values` chooses each column's type, and `kept` saves the input's own types.
"""

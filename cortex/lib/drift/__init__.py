"""Compares the rows that a model gets with a reference sample.

Each column of the reference is divided into bins. A row becomes one bin number for each column, so
no caller's value is kept, and the rows of several processes add up.

    files      reads a reference file into columns
    cells      makes cells comparable, and finds the prediction in a result
    reference  chooses each column's bins, and puts a payload's rows into them
    windows    keeps the most recent rows of all workers
    report     says from the counts which columns have drifted
    measure    the distance and the test that it uses

The supervisor imports the last three, so they must not import NumPy.
"""

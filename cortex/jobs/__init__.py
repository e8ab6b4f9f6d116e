"""Runs the work that goes through a queue: batch jobs, tasks and async requests.

`service` submits a job, and `status` reports on it. In a worker, `scheduler` finds the active jobs.
For each, `producer` reads the `inputs` and queues batches of rows, and the loop in `consumer` takes
them and calls a `runner` process, which holds the predictor. `state` has all that is stored, and
`outputs` joins the results into one table.
"""

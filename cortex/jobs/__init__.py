"""Work that goes through a queue: batch jobs, async requests and tasks."""

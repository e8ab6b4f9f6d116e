"""Stores jobs and async requests in an API's state folder, which is local or in S3.

    active/, recent/, jobs/   batch jobs and tasks: see `jobs`
    requests/                 async requests: see `requests`
    strays/                   messages that could not be read, as `FailedMessage` records

Records are JSON, and `records` defines them. Their field names and paths are a stored format: a
release must open whatever an earlier one has written, and refuses a later format by name.
"""

"""Model versions: finding them in storage, deciding which serve, and loading them.

A *revision* is a version with the exact files that one listing of storage found. The supervisor
sends every worker a *plan* for each model: the revisions that serve, and at most one *trial*. A
trial starts to serve once every worker has validated it and it has won any rollout.

In the supervisor:

    discovery        lists the revisions in storage
    controller       turns listings and workers' reports into plans
    controller_pool  connects workers to their controller, and gives its metrics
    state, policy    one model's state, and the pure functions that choose its next plan
    records          the verdicts that are kept across restarts

In each worker:

    registry         all of an API's models: the entry point of this package
    routing          one model: from "latest", a number or a label to a loaded version
    cache, loader    the versions in memory and on disk, and the runtimes that load them
    validation, gate the checks that a revision must pass before it serves
    rollout          shadow and canary traffic
    context          the versions that one request is using
"""

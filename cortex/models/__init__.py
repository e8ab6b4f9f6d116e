"""Model versions: finding them in storage, deciding which serve, and loading them.

A *revision* is a version with the exact files that one listing of storage found. The supervisor
sends every worker a *plan* for each model: the revisions that serve, and at most one *trial*. A
trial is a new revision, which serves once every worker has validated it and it has won any rollout.
A request holds a *lease* on each version that it uses, which keeps that version loaded.

In the supervisor:

    discovery        lists the revisions in storage
    controller       turns listings and workers' reports into plans
    controller_pool  connects workers to their controller, and reports its metrics
    state, policy    one model's state, and the pure functions that choose its next plan
    records          the verdicts and pins that are kept across restarts
    record_sync      writes them, and reads those of other replicas
    project_digest   tells whether the project has changed since a verdict

In each worker:

    registry         all of an API's models: the entry point of this package
    routing          one model: from "latest", a number or a label to a loaded version
    cache, loader    the versions in memory and on disk, and the runtimes that load them
    validation, gate the checks that a revision must pass before it serves
    rollout          shadow and canary traffic
    context          the versions that one request is using
    inference        runs a leased version for a request
    tf_serving       versions that run in a TF Serving
"""

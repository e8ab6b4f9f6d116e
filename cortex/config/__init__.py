"""Reads every kind of configuration into one frozen `ApiSpec`.

`target.load_spec` gives one API, and `server.load_server` all that a process is to run. Each API
goes through these steps:

    target      tells what the user named: a project, a spec, a model or a class
    selection   picks one API out of the parsed file, and has `validation` check its keys
    resolution  fills in defaults and resolves paths, with `predictor` and `models` for those keys

`spec` and `predictor_spec` define the keys, from the types in `keys`.
"""

"""What `ort` and `tf` share, and any other binding of a model runtime could.

    load     a load that its caller can walk away from; `floats` is what it sets on its thread
    heap     memory that comes back when a model is freed
    rest     memory that comes back when the runs have stopped
    errors   the errors of runs and loads

Besides lifeguard's public names, this uses only `_core.wait` and `_platform`.
"""

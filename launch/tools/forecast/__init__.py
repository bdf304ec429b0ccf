"""`widthwise forecast`: a scaling law through finished runs, and the loss that it predicts.

`law` is the formula and its fit. `forecaster` adds intervals, and refuses what the runs cannot support. `command` takes
the runs from a ladder or from a `run_table`.
"""

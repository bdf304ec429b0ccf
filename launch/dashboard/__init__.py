"""All runs and studies at a glance.

`library` reads a folder of them into JSON views. The page in static/ draws those, live from the `server` or from the
one file that `page` writes. `listing` is the table in the terminal.
"""

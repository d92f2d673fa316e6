"""The parts of a `Report`.

`entries` has its data. From that, `verdict` makes the opening sentences and `rows` the table, which
`printing` lays out. `storage` is the JSON.
"""

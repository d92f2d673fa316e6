"""The parts of a `Report`.

`entries` are what passes record, and `gains` what they declare about them. From both, `verdict`
makes the opening sentences and `rows` the table, which `printing` lays out. `storage` is the JSON.
"""

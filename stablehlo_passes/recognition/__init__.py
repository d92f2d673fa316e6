"""The engine that finds a formula in plain arithmetic, however that is spelled.

`recognizer` drives a search. A `trace` follows what is computed from a few values, and `rules` give
each of those values a polynomial, its term. A value whose term equals the formula, or a gradient
derived from it, is replaced. `formulas/` does all of that for a formula that is simply written out.
"""

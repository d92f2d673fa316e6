"""The pass `mixed-precision`. Start reading at `pass_.py`.

`products.py` chooses the products, and `storage.py` the values that are kept in half precision.
"""

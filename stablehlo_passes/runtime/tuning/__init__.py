"""`tune=True`: times the choices that a rule can get wrong. Start reading at `tuner.py`."""

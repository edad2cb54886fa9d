"""One module per `model_type`. Its `refine` says how the family differs from llama.

`READS`, if it has one, names the settings that `refine` takes care of and that others refuse.
"""

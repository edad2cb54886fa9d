"""One module per `model_type`. Its `refine` says how the family differs from llama."""

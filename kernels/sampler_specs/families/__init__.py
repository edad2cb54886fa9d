"""One module per `model_type`, whose `FAMILY` says how the family differs from llama."""

"""The failures that the sampler explains to its user. Any other exception is a bug."""


class StartupError(Exception):
    """The model, the options or the machine rule out serving."""


class InvalidRequestError(Exception):
    """A request can never run. Nothing of its call was started."""


class NotServingError(Exception):
    """The engine cannot take the request in its present state."""


class WeightError(Exception):
    """Tensors from a checkpoint or a trainer do not fit the model."""


class RankError(Exception):
    """An expert-parallel rank has died or hangs, and the server cannot go on."""

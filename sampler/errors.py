"""The failures that the sampler explains to its user. Any other exception is a bug.

`sampler/serving/errors.py` maps them to status codes.
"""


class StartupError(Exception):
    """The model, the options or the machine rule out serving."""


class InvalidRequestError(Exception):
    """A request can never run. Nothing of its call was started."""


class NotServingError(Exception):
    """The sampler cannot take the request until its caller wakes it or sends weights."""


class UnavailableError(NotServingError):
    """The sampler is loading, stopping or restarting."""


class OverloadedError(Exception):
    """The queue of calls is full, or a client reads its results too slowly."""


class AbortedError(Exception):
    """The call was given up, and may be tried again."""


class EngineError(Exception):
    """The engine failed while it computed the call."""


class WeightError(Exception):
    """Tensors from a checkpoint or a trainer do not fit the model."""


class ChecksumError(Exception):
    """A chunk of weights changed on its way."""


class LeaseExpiredError(Exception):
    """A trainer fell silent in the middle of a weight update."""


class RankError(Exception):
    """An expert-parallel rank has died or hangs, and the server cannot go on."""

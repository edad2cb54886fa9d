"""An exclusive client's demand that every token of a call comes from its own weights."""

from collections.abc import Iterable

from sampler.engine.adapters import Adapters
from sampler.engine.lifecycle import Lifecycle
from sampler.errors import NotServingError

_TAKEN_OVER = "another client has synced its weights since this one; call sync_weights() again"
_NEVER_SYNCED = "the sampler serves its checkpoint, not this client's weights; call sync_weights()"
_OTHER_BASE = "another client has replaced the base weights, to which this client's adapter applies"
_OTHER_ADAPTER = "another client has synced or dropped the adapter {!r}; call sync_adapter() again"


class Claim:
    def __init__(
        self, owner: str, names: Iterable[str], lifecycle: Lifecycle, adapters: Adapters
    ) -> None:
        """Raises unless the base and the adapters of these names are the owner's now.

        A client that has synced an adapter has thereby taken the checkpoint for its base.
        """
        self._owner, self._lifecycle, self._adapters = owner, lifecycle, adapters
        self._base = base = lifecycle.ownership
        self._own = {
            name: each.ownership
            for name, each in adapters.served.items()
            if each.ownership.owner == owner
        }
        if others := set(names) - self._own.keys():
            raise NotServingError(_OTHER_ADAPTER.format(min(others)))
        if base.synced and base.owner != owner:
            raise NotServingError(_OTHER_BASE if self._own else _TAKEN_OVER)
        if not (base.synced or self._own):
            raise NotServingError(_NEVER_SYNCED)

    def breach(self, names: Iterable[str | None]) -> str | None:
        """Why samples of these adapters may hold another's tokens, if they may. For any thread."""
        base, served = self._lifecycle.ownership, self._adapters.served
        if base is not self._base and (self._base.synced or base.owner != self._owner):
            return _OTHER_BASE if self._own else _TAKEN_OVER
        for name in filter(None, names):
            if name not in served or served[name].ownership is not self._own[name]:
                return _OTHER_ADAPTER.format(name)
        return None

"""How a sampler tells which client's weights it serves."""

import secrets
from dataclasses import dataclass, field

from sampler_protos.v1 import sampler_pb2 as pb
from trainer_bridge import arguments


@dataclass
class Owner:
    exclusive: bool = False
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    """Sent with every sync. Not from `random`, which trainers seed."""

    @property
    def required(self) -> str:
        """The `owner` of a Generate or Score call. If it is empty, any weights will do."""
        return self.id if self.exclusive else ""

    def synced_last(self, status: pb.StatusResponse, adapter: str | None) -> bool:
        """An adapter is the owner's only over its own base, or the checkpoint's."""
        owns_base = status.weights_owner == self.id
        if adapter is None:
            return owns_base
        owns_adapter = status.adapter_owners.get(arguments.adapter_name(adapter)) == self.id
        return owns_adapter and (owns_base or not status.weights_synced)

"""How a sampler tells which client's weights it serves."""

import secrets
from dataclasses import dataclass, field


@dataclass
class Owner:
    exclusive: bool = False
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    """Sent with every sync. Not from `random`, which trainers seed."""

    @property
    def required(self) -> str:
        """The `owner` of a Generate or Score call. If it is empty, any weights will do."""
        return self.id if self.exclusive else ""

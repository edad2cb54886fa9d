"""Sends a trainer's weights to the sampler. Users reach it through the clients."""

from trainer_bridge.sync.hook import sync_every
from trainer_bridge.sync.options import AdapterOptions, Mode, SyncOptions, SyncReport
from trainer_bridge.sync.sender import WeightSender
from trainer_bridge.sync.sources import Source

__all__ = [
    "AdapterOptions",
    "Mode",
    "Source",
    "SyncOptions",
    "SyncReport",
    "WeightSender",
    "sync_every",
]

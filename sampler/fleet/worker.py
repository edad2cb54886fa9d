"""A replica's process: an ordinary server, with one more service for its fleet."""

import json
import logging
import os
import shutil
import sys
import threading
from dataclasses import replace
from pathlib import Path

from sampler.errors import StartupError
from sampler.imports import without_collections
from sampler.options import EngineOptions
from sampler.serving.access import Access
from sampler.serving.server import ServerOptions, serve
from sampler.serving.service import Backend


def main() -> int:
    """`LocalProcess` writes the settings to stdin, and reads the outcome from stdout."""
    settings = json.loads(sys.stdin.readline())
    folder, options = Path(settings["folder"]), EngineOptions(**settings["engine"])

    def follow_parent() -> None:
        os.read(0, 1)  # Nothing more is written, so this returns when the parent has gone.
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    logging.basicConfig(
        format=f"%(asctime)s [replica {settings['index']}] %(message)s", datefmt="%Y-%m-%d %H:%M:%S"
    )
    logging.getLogger("sampler").setLevel(logging.INFO)

    def load() -> Backend:
        with without_collections():
            import torch

            from sampler.fleet.worker_service import ReplicaBackend

        device, first = options.device, settings["first_gpu"]
        if device in ("auto", "cuda") and torch.cuda.is_available():
            device = "cuda:" + ",".join(map(str, range(first, first + options.expert_parallel)))
        placement = Path(options.placement) if options.placement else None
        return ReplicaBackend(replace(options, device=device, placement=placement))

    access = Access(host=settings["host"], port=0, token=settings["token"])
    if settings["tls"]:
        access = replace(access, tls_cert=folder / "cert.pem", tls_key=folder / "key.pem")
    try:
        return serve(options.model, load, ServerOptions(access=access, log_interval=0))
    except StartupError as error:
        print(error, flush=True)
        return 1


if __name__ == "__main__":
    sys.exit(main())

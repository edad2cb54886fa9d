"""A trainer for tests to kill or suspend: ADDRESS FOLDER DEVICE OPTIONS."""

import ast
import sys

from safetensors.torch import load_file

from trainer_bridge import SamplerClient, SamplerError


def stalling(pairs):
    for index, pair in enumerate(pairs):
        if index == len(pairs) // 2:
            print("halfway", flush=True)
            input()
        yield pair


if __name__ == "__main__":
    address, folder, device, options = sys.argv[1:]
    tensors = load_file(f"{folder}/model.safetensors", device=device)
    with SamplerClient(address) as client:
        try:
            print(client.sync_weights(stalling(tensors.items()), **ast.literal_eval(options)))
        except SamplerError as error:
            print(error)

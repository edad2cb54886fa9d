"""Where a model's files may come from."""

import json

import pytest
from huggingface_hub import constants

from sampler.errors import StartupError
from sampler.model.checkpoint import Checkpoint
from sampler.model.weight_files import INDEX
from tests.engines import start_engine
from tests.model.test_checkpoint import assert_serves
from tests.servers import patched, serve
from tests.tiny import save_tiny, tiny_model

COMMIT = "0123456789" * 4


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache"


@pytest.mark.parametrize("path", ["../other", "inner/../../other", "{root}/other"])
def test_an_index_may_not_leave_its_folder(tmp_path, path):
    model, folder = save_tiny(tmp_path / "other", "mixtral"), tmp_path / "model"
    model.config.save_pretrained(folder)
    (folder / "inner").mkdir()
    name = f"{path.format(root=tmp_path)}/model.safetensors"
    (folder / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": name}}))
    with pytest.raises(StartupError, match=f"{INDEX} names {name}, which is outside"):
        start_engine(folder)


@pytest.mark.parametrize("weight_map", [[], {}, ["model.safetensors"], {"a": 1}, {"a": ["b"]}])
def test_a_malformed_index_is_named(tmp_path, weight_map):
    tiny_model("mixtral").config.save_pretrained(tmp_path)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(StartupError, match=INDEX):
        start_engine(tmp_path)


def test_a_model_that_transformers_cached_in_part_is_served_offline(cache):
    trees = pytest.importorskip("huggingface_hub._tree_cache")
    model, repo = tiny_model("mixtral"), cache / "models--maker--tiny"
    model.save_pretrained(repo / "blobs", max_shard_size="100KB")
    (snapshot := repo / "snapshots" / COMMIT).mkdir(parents=True)
    names = [blob.name for blob in (repo / "blobs").iterdir()]
    for name in names:
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(COMMIT)
    entry = trees.TreeCacheEntry(size=1, blob_id=COMMIT)
    trees.write_tree_cache(
        str(repo), COMMIT, dict.fromkeys([*names, "original/params.json"], entry)
    )
    assert_serves("maker/tiny", model)

    (shard := min(snapshot.glob("*.safetensors"))).unlink()
    with pytest.raises(StartupError, match=f"cannot download {shard.name} of maker/tiny"):
        start_engine("maker/tiny")


@pytest.mark.parametrize(
    "name", ["/no/such", "./typo", "../typo", "~/typo", "a/b/c", "typo/", __file__]
)
def test_a_path_is_never_looked_for_on_the_hub(name):
    with pytest.raises(StartupError, match=r": no such folder($|; this is a file)"):
        Checkpoint(name)


@pytest.mark.parametrize("name", ["models/typo", "a--b"])
def test_a_name_that_could_be_either_gets_both_causes(name):
    with pytest.raises(StartupError, match="no such folder, and the hub gave no such model"):
        Checkpoint(name)


def test_a_mistyped_path_fails_before_the_engine_is_imported(tmp_path):
    command = patched("import sys; sys.modules['sampler.engine.core'] = None")
    with serve(tmp_path / "typo", command=command, wait=False) as server:
        assert server.process.wait(60) == 1
        assert server.log.endswith(f"moe-sampler serve: {tmp_path}/typo: no such folder\n")

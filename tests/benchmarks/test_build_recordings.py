import json
import random

from benchmarks import build_recordings as build


def characters(text):
    return list(text.encode())


def test_reasoning_keeps_long_groups_of_the_chosen_models_without_loops(tmp_path):
    varied = random.Random(0).randbytes(5000).hex()
    (tmp_path / "data").mkdir()
    for name, model in build.REASONERS.items():
        cases = (model, varied), (model, "short"), (model, "loop " * 2000), ("other", varied)
        results = [
            {"prompt": name, "llm": llm, "thinking": [text, None], "output": ["1", " 2\n"]}
            for llm, text in cases
        ]
        (tmp_path / f"data/output_queries_{name}.json").write_text(json.dumps({"results": results}))
    groups = list(build.reasoning(tmp_path, characters))
    assert [bytes(group["prompt"]).decode() for group in groups] == list(build.REASONERS)
    [long], [short] = groups[0]["samples"]
    assert bytes(long["new"]).decode() == f"<think>\n{varied}"[:8192]
    assert bytes(short["new"]) == b"<think>\n\n</think>\n\n2<|im_end|>"


def test_an_agent_is_given_all_that_it_did_not_write(tmp_path, monkeypatch):
    call = {"function": {"name": "f", "arguments": "{}"}}
    chat = [
        {"role": "system", "content": "rules"},
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "5"},
        {"role": "assistant", "content": "five"},
        {"role": "user", "content": "bye"},
    ]
    (path := tmp_path / "historical_trajectories/gpt-4o-airline.json").parent.mkdir()
    path.write_text(json.dumps([{"task_id": task, "traj": chat} for task in (0, 1, 0)]))
    monkeypatch.setattr(build, "AGENT_TASKS", 1)
    turns = [
        {
            "given": "<|im_start|>hi<|im_end|><|im_start|>",
            "new": '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call><|im_end|>',
        },
        {"given": "<|im_start|>5<|im_end|><|im_start|>", "new": "five<|im_end|>"},
    ]
    assert list(build.agent(tmp_path, str)) == [{"prompt": "rules", "samples": [turns] * 2}]

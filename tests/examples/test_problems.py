import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from examples.problems import Problem, main, read_problems

EXPECTED = [Problem('Is 2; or "3", or\n4 é?', Decimal(1250)), Problem("Cold?", Decimal("-2.5"))]
QUOTED = '"Is 2; or ""3"", or\n4 é?"'
JSON = '{"%s": "Is 2; or \\"3\\", or\\n4 é?", "answer": "So 5*250.\\n#### 1,250"}\n'
FILES = {
    "plain.csv": f"question,answer\n{QUOTED},1250\nCold?,-2.5",
    "excel.CSV": f"\ufeffQuestion;ANSWER ;\n{QUOTED};1250.0;\n;;\nCold?;-2.5;\n".replace(
        "\n", "\r\n"
    ),
    "titled.csv": f"Week 1\n\nid, answer, question\n1, 1250, {QUOTED}\n\n2, \u22122.5, Cold?\n\n",
    "tabs.tsv": f"question\tanswer\n{QUOTED}\t1.25E3\nCold?\t-2.5\n",
    "windows.jsonl": "\ufeff" + JSON % "Question" + '\r\n{"answer": -2.5, "question": "Cold?"}\r\n',
    "lines.json": JSON % "prompt" + '{"answer": -2.5, "prompt": "Cold?"}',
    "array.json": f'[\n{JSON % "problem"},\n{{"answer": -2.5, "problem": "Cold?"}}]',
    "boxed.csv": f'question,answer\n{QUOTED},"\\boxed{{5}}*250\n#### 1,250"\nCold?,\\boxed{{-2.5}}',
    "trailing.csv": f"question,answer,year\n{QUOTED},1250,2020,\nCold?,-2.5,100,\n",
    "stray.csv": f"question,answer,note\n{QUOTED},1250,\nCold?,-2.5,easy,\n",
}


@pytest.mark.parametrize("name", FILES)
def test_files_read_the_same_however_they_were_saved(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert read_problems(str(tmp_path / name)) == EXPECTED


def test_parquet_files_and_data_sets_read_with_other_column_names(tmp_path, monkeypatch):
    table = pa.table({"Task": [p.question for p in EXPECTED], "gold": [1250, -2.5]})
    (tmp_path / "set").mkdir()
    pq.write_table(table, tmp_path / "set" / "test.parquet")
    assert read_problems(str(tmp_path / "set" / "test.parquet"), ["task", "gold"]) == EXPECTED
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    assert read_problems(f"{tmp_path}/set:default", ["task", "gold"], "test") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"task,answer\nq,1\n", "no header line names the columns question and answer"),
        ("a.csv", b"question,answer\nq,1\nOne, two,3\n", "line 3 has more cells"),
        ("a.csv", b'question,answer\n"q,1\nr,2\n', "a missing quote"),
        ("a.csv", b'question,answer\nq,"1,250"\n', "line 2: write the answer '1,250' as"),
        ("a.csv", b"question;answer\nq;1.250\n", "line 2: .* may separate thousands"),
        ("a.csv", b"question,answer\nq\n", "line 2 has no text or number as its answer"),
        ("a.csv", b"question,answer\nq,1\nTotal,1\n", "line 3 is a row of totals"),
        ("a.csv", b"question,answer,Answer\nq,1,2\n", "needs one column 'answer'"),
        ("a.csv", b"question,answer\n\xe9,1\n", "not UTF-8"),
        ("a.csv", b"question,answer\n", "holds no problems"),
        ("a.jsonl", b'\n{"question": "q", "answer": NaN}', "line 2 has no .* its answer: nan"),
        ("a.jsonl", b'{"question": NaN, "answer": 1}', "line 1 has no .* its question: nan"),
        ("a.json", b'[{"question": "q", "answer": 1}, 2]', "row 2 is not one JSON object"),
        ("a.json", b'[{"question": "q", "answer": 1},]', "line 1 column 3"),
        ("a.json", b'{"prompt": [{"content": "q"}], "answer": 1}', "needs a role"),
        ("a.json", b'{"prompt": [], "answer": 1}', "must end with the role 'user'"),
        (
            "a.json",
            b'{"prompt": [{"role": "user", "content": [{"type": "image"}]}], "answer": 1}',
            "content must be text",
        ),
        ("a.csv", b"question,answer\nq,\\pi\nr,See the back of the book\n", "line 3: write"),
        ("a.csv", b"question,answer\nq,\\pi\nr,nan\n", "line 3: write"),
        ("a.csv", b"question;answer\nq;\\pi\nr;2,5\n", "line 3: write the answer '2,5'"),
        ("a.csv", b"question,answer\nq,12 apples\n", "line 2: write"),
        # A comma that splits a cell, and pushes only an empty one past the header.
        ("a.csv", b"question,answer,note\nq,2,000,\n", "line 2 has more cells"),
        ("a.csv", b"question,answer,a,b\nq,1,,\nr,2,5,,\n", "line 3 has more cells"),
        ("a.csv", b"question,answer,note\nq,1,,\nr,2,000,,\n", "line 3 has more cells"),
        ("a.csv", b"question,answer,note\nq,1,\nAdd 1,2,3,\n", "line 3 has more cells"),
        ("a.csv", b"answer,question,note\n1,q,\n2,One, two,\n", "line 3 has more cells"),
        ("a.csv", b"question,answer,\nq,2,000\n", "line 2: 2,000 may be one number"),
        ("a.csv", b"question,answer,note\nq,1\nr,2,000\n", "line 3: 2,000 may be one number"),
        ("a.xlsx", b"PK", "must end in .jsonl"),
    ],
)
def test_doubtful_files_are_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_problems(str(tmp_path / name))


def parquet(tmp_path, table):
    pq.write_table(table, tmp_path / "train.parquet")
    return str(tmp_path / "train.parquet")


CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Half of 1?"}]


def test_verls_parquet_is_read_without_naming_columns(tmp_path):
    rows = [
        {
            "data_source": "math",
            "prompt": CHAT,
            "reward_model": {"style": "rule", "ground_truth": truth},
            "extra_info": {"question": "unused", "answer": "unused"},
        }
        for truth in (r"\frac{1}{2}", "1,000", "1,2", "-3")
    ]
    answers = r"\frac{1}{2}", Decimal(1000), "1,2", Decimal(-3)
    problems = read_problems(parquet(tmp_path, pa.Table.from_pylist(rows)))
    assert problems == [Problem("Half of 1?", answer, CHAT) for answer in answers]


@pytest.mark.parametrize("suffix", ["parquet", "json"])
def test_trls_chats_keep_their_own_fields_when_saved_by_datasets(tmp_path, suffix):
    from datasets import Dataset

    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    chat = [CHAT[1], {"role": "assistant", "tool_calls": [call]}, CHAT[1]]
    solutions = r"$\frac{1}{2}$", "#### Steps\nHalve it, to get $\\boxed{0.5}$."
    data = Dataset.from_dict({"prompt": [chat, CHAT], "solution": solutions})
    getattr(data, f"to_{suffix}")(path := str(tmp_path / f"data.{suffix}"))
    assert read_problems(path) == [
        Problem("Half of 1?", r"\frac{1}{2}", chat),
        Problem("Half of 1?", Decimal("0.5"), CHAT),
    ]


@pytest.mark.parametrize(
    ("kind", "answers"),
    [("float32", ["0.1", "12345.67", "1e12", str(2**30)]), ("float16", ["0.1", "32768"])],
)
def test_narrow_floats_are_read_as_they_were_written(tmp_path, kind, answers):
    truths = pa.StructArray.from_arrays([np.array(answers, kind)], ["ground_truth"])
    table = pa.table({"question": ["q"] * len(answers), "reward_model": truths})
    problems = read_problems(parquet(tmp_path, table))
    assert [problem.answer for problem in problems] == list(map(Decimal, answers))


@pytest.mark.parametrize("missing", [float("nan"), None])
def test_a_missing_question_in_parquet_is_refused(tmp_path, missing):
    table = pa.table({"question": pa.array([1.5, missing], pa.float32()), "answer": [1, 2]})
    with pytest.raises(ValueError, match="row 2 has no text or number as its question"):
        read_problems(parquet(tmp_path, table))


def test_json_keeps_text_that_looks_like_a_date_and_every_digit(tmp_path):
    rows = [{"question": "2020-01-01", "answer": answer} for answer in (2**70, "007", 1e-12)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    expected = [Problem("2020-01-01", Decimal(answer)) for answer in (2**70, 7, "1e-12")]
    assert read_problems(str(tmp_path / "a.json")) == expected


def test_the_command_prints_the_columns_that_it_is_given(tmp_path, capsys):
    rows = [{"task": {"text": "q"}, "gold": 1e3}, {"task": {"text": CHAT[1:]}, "gold": "1/2"}]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    main([str(path), "--columns", "task.text", "gold"])
    assert capsys.readouterr().out == f"1000\t'q'\n1/2\t{CHAT[1:]}\n"
    with pytest.raises(SystemExit, match=r"but has .*task\.text.*see --columns"):
        main([str(path)])
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert "--columns QUESTION ANSWER" in capsys.readouterr().out

from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from examples.problems import Problem, read_problems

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
        ("a.csv", b"prompt,answer\nq,1\n", "no header line names the columns question and answer"),
        ("a.csv", b"question,answer\nq,1\nOne, two,3\n", "line 3 has more cells"),
        ("a.csv", b'question,answer\n"q,1\nr,2\n', "a missing quote"),
        ("a.csv", b'question,answer\nq,"1,250"\n', "line 2: write the answer '1,250' as"),
        ("a.csv", b"question;answer\nq;1.250\n", "line 2: .* may separate thousands"),
        ("a.csv", b"question,answer\nq\n", "line 2 has no text or number as its answer"),
        ("a.csv", b"question,answer\nq,1\nTotal,1\n", "line 3 is a row of totals"),
        ("a.csv", b"question,answer,Answer\nq,1,2\n", "needs one column 'answer'"),
        ("a.csv", b"question,answer\n\xe9,1\n", "not UTF-8"),
        ("a.csv", b"question,answer\n", "holds no problems"),
        ("a.jsonl", b'\n{"question": "q", "answer": NaN}', "line 2: write the answer 'nan'"),
        ("a.jsonl", b'[{"question": "q", "answer": 1}]', "line 1 is not one JSON object"),
        ("a.xlsx", b"PK", "must end in .jsonl"),
    ],
)
def test_doubtful_files_are_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_problems(str(tmp_path / name))


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("So 5 * 250 = $1,250.00.", 1250, 1),
        ("1250, or rather 7", 1250, 0),
        ("It is -3", 3, 0),
        ("It is \u22123", -3, 1),
        ("Pages 1-3", 3, 1),
        ("1,2,3", 3, 1),
        ("About .5", "0.5", 1),
        ("No idea", 0, 0),
    ],
)
def test_the_last_number_earns_the_reward(completion, answer, reward):
    assert Problem("q", Decimal(answer)).reward(completion) == reward

"""Writing, reading and running job files."""

import json
from pathlib import Path

import file_helpers as helpers
import pytest
from file_helpers import read_directory, run_command, run_refused

from cleanplate.plugin.batch import job_spec

REMOVE = "remove plate --matte matte"


def test_a_job_file_runs_from_anywhere_as_the_command_would(monkeypatch):
    helpers.write_png_shot()
    run_command(f"{REMOVE} -o direct --feather 2 --cuts none")
    run_command(f"{REMOVE} -o saved --feather 2 --cuts none --save-job jobs/a.json")
    assert not Path("saved").exists()
    document = {"version": 1, "command": "remove", "plate": "../plate", "matte": "../matte"}
    document |= {"output": "../written", "controls": {"feather": "2", "cuts": "none"}}
    Path("jobs/b.json").write_text(json.dumps(document), encoding="utf-16")
    root = Path.cwd()
    monkeypatch.chdir("matte")
    run_command("run ../jobs/a.json")
    run_command("run ../jobs/b.json")
    assert (
        read_directory(root / "direct")
        == read_directory(root / "saved")
        == read_directory(root / "written")
    )


def test_everything_in_a_job_round_trips_through_its_file():
    strokes = {"version": 1, "strokes": [{"frame": -1, "kind": "add", "points": [[1, 2.5]]}]}
    document = {"command": "remove", "plate": 'é "$(p)" #.exr', "output": "o/{{x}}.####.exr"}
    document |= {"strokes": strokes, "key": ["a:b:-3=k=1.png"], "box": ["2=1,2,3,4"]}
    document |= {"frames": "1-9x2", "controls": {"cuts": "none", "objects": "a,b", "solve": "s"}}
    job_spec.parse_job_spec(document, Path.cwd()).write_file(Path("job.json"), overwrite=False)
    assert job_spec.read_job_file(Path("job.json")) == job_spec.parse_job_spec(document, Path.cwd())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"command": "remove",}', "line 1"),
        ("[]", "one object"),
        (r'{"\udcff": 1}', "not valid Unicode"),
        ('{"version": 2}', "upgrade"),
        ('{"command": "remove", "plate": "p"}', '"output" is missing'),
        ('{"plate": "p", "plate": "q"}', "twice"),
        ('{"command": "remove", "plate": "p", "output": "o", "grow": 2}', "no field named 'grow'"),
        ('{"command": "remove", "plate": 3, "output": "o"}', "plate cannot be 3"),
        ('{"command": "segment", "plate": "p", "output": "o", "matte": "m"}', "takes no matte"),
        ('{"command": "erase", "plate": "p", "output": "o"}', "command cannot be 'erase': use"),
        ('{"command": "remove", "plate": "p", "output": "o", "box": [[1]]}', "box cannot hold [1]"),
        (
            '{"command": "remove", "plate": "p", "output": "o", "controls": 2}',
            "controls cannot be 2",
        ),
    ],
)
def test_a_bad_job_file_is_explained(text, message):
    Path("job.json").write_text(text)
    assert message in run_refused("run job.json")

"""A studio's flow model is an input like any other: found from its job, and never stale."""

import json
import shutil
from pathlib import Path

import file_helpers as helpers
import onnx
import pytest
from file_helpers import convert_type, read_directory, run_command, run_refused

import cleanplate
from cleanplate.engine.execution import ExecutionContext
from cleanplate.errors import Cancelled
from cleanplate.onnx_models.flow.learned import FLOWNET_PATH
from cleanplate.plugin import runner
from cleanplate.plugin.batch import job_spec

REMOVE = "remove plate --matte matte"


@pytest.fixture(autouse=True)
def shot(_use_temporary_directory):
    shutil.copyfile(FLOWNET_PATH, "own.onnx")
    return helpers.write_png_shot()


def replace_model():
    model = onnx.load("own.onnx")
    model.doc_string = "trained again"
    onnx.save(model, "own.onnx")


def test_a_job_file_finds_its_model_from_its_own_directory(monkeypatch):
    run_command(f"{REMOVE} -o built_in --flow flownet")
    job = {"command": "remove", "plate": "plate", "matte": "matte", "output": "out"}
    Path("a.json").write_text(json.dumps(job | {"controls": {"flow": "own.onnx"}}))
    run_command(f"{REMOVE} -o saved --flow own.onnx --save-job jobs/b.json")
    monkeypatch.chdir("matte")
    run_command("run ../a.json")
    run_command("run ../jobs/b.json")
    assert (
        read_directory("../out")
        == read_directory("../saved")
        == read_directory("../built_in")
        != {}
    )


@pytest.mark.parametrize(
    ("model", "message"),
    [("raft", "use auto, dis, flownet, FILE.onnx"), ("gone.onnx", "gone"), ("text.onnx", "model")],
)
def test_a_model_that_cannot_be_used_is_refused(model, message):
    Path("text.onnx").write_text("not a model")
    assert message in run_refused(f"{REMOVE} -o out --flow {model}")


def test_a_saved_solve_compares_the_model_s_content_and_not_its_path():
    run_command(f"{REMOVE} -o first --solve saved --flow own.onnx")
    shutil.copyfile("own.onnx", "Moved.ONNX")
    replace_model()
    for flow in "own.onnx", "dis", "auto":
        assert "another flow" in run_refused(f"{REMOVE} -o out --solve saved --flow {flow}")
    assert "from the solve" in run_command(f"{REMOVE} -o out --solve saved --flow Moved.ONNX")
    run_command("remove plate -o bare --solve saved")
    assert read_directory("out") == read_directory("bare") == read_directory("first")


def test_python_and_the_command_line_share_a_saved_solve(shot):
    plates, mattes = convert_type(shot.plates, "u1"), convert_type(shot.mattes, "u1")
    controls = {"first_frame": 1001, "solve": "saved", "flow": Path("own.onnx")}
    result = cleanplate.remove(plates, mattes, **controls)[1]
    run_command(f"{REMOVE} -o out --solve saved --flow own.onnx")
    assert helpers.has_same_bits(helpers.read_image("out/p.1002.png")[1], result)
    replace_model()
    with pytest.raises(cleanplate.CleanplateError, match="another flow"):
        cleanplate.remove(plates, mattes, **controls)[1]


def test_a_stopped_job_does_not_resume_with_another_model():
    run_command(f"{REMOVE} -o out --flow own.onnx --save-job job.json")
    with pytest.raises(Cancelled):
        runner.run_job(
            job_spec.read_job_file(Path("job.json")),
            ExecutionContext(1, is_cancelled=Path("out/p.1001.png").exists),
        )
    replace_model()
    assert "already exists" in helpers.call_main("run job.json")[2]
    assert "Wrote 3 frames" in run_command("run job.json --overwrite")


def test_a_farm_solves_again_with_a_new_model_and_leaves_out_a_job_with_none():
    def plan_solve_directory():
        run_command("farm job.json -o t.json --overwrite")
        return job_spec.read_job_file(Path("t.farm/job.json")).controls["solve"]

    run_command(f"{REMOVE} -o out --flow own.onnx --save-job job.json")
    first = plan_solve_directory()
    assert plan_solve_directory() == first
    replace_model()
    assert plan_solve_directory() != first
    Path("own.onnx").unlink()
    assert "own.onnx" in run_refused("farm job.json -o other.json")


def test_a_tilde_means_home_in_python_too_and_may_begin_a_plain_name(shot, monkeypatch):
    Path("home").mkdir()
    Path("own.onnx").rename("home/own.onnx")
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(Path("home").absolute()))
    cleanplate.remove(shot.plates, shot.mattes, flow="~/own.onnx", solve="~/saved")[0]
    assert Path("home/saved/solve.json").exists()
    run_command(f"{REMOVE} -o ~take2 --flow ~/own.onnx")
    assert len(read_directory("~take2")) == 3

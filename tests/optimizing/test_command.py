"""rulegen-opt, run as a user runs it."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from small_models import assert_same, build, linear_chain, operators


@pytest.fixture
def run(tmp_path):
    onnx.save(linear_chain(256), tmp_path / "model.onnx")

    def command(*args):
        line = [sys.executable, "-m", "optimizer.cli", *args]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=False)

    return command


def test_a_run_prints_its_figures_and_writes_its_files(run, tmp_path):
    np.savez(tmp_path / "x.npz", x=np.ones((200, 256), np.float32))
    done = run("model.onnx", "--inputs", "x.npz", "--report", "r.json", "--time-limit", "25")
    assert done.returncode == 0
    for text in ("Faster", "95% interval", "x [200, 256]", "Rules used", "Output error", "MatMul"):
        assert text in done.stdout
    assert "searching" in done.stderr
    assert "\x1b" not in done.stdout + done.stderr
    assert operators(onnx.load(tmp_path / "model.opt.onnx")) == {"MatMul": 1}
    assert_same(linear_chain(256), tmp_path / "model.opt.onnx")
    report = json.loads((tmp_path / "r.json").read_text())
    (node,) = onnx.load(tmp_path / "model.opt.onnx").graph.node
    assert report["renamed"] == {old.name: [node.name] for old in linear_chain().graph.node}


def test_it_says_so_when_nothing_is_faster(run, tmp_path):
    done = run("model.onnx", "-o", "same.onnx", "--no-builtin-rules", "--shape", "x:2,256")
    assert "Nothing is faster" in done.stdout
    assert onnx.load(tmp_path / "same.onnx") == linear_chain(256)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["absent.onnx"], "No such file"),
        (["model.onnx", "--shape", "x=1"], "expected something like"),
        (["model.onnx", "--dim", "m=1"], "no dynamic dimension"),
        (["model.onnx", "--groups", "vertcal"], "did you mean vertical"),
        (["model.onnx", "-o", "nowhere/out.onnx"], "no folder nowhere"),
        (["model.onnx", "--report", "r.txt"], ".html or .json"),
    ],
)
def test_bad_input_gets_one_message_and_no_file(run, tmp_path, args, cause):
    done = run(*args)
    assert done.returncode == 1
    assert cause in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_strict_fails_on_an_unchecked_result(run, tmp_path):
    model = build("(float[4] x) => (float[4] y)", "y = mine.Op(x)", domains=', "mine" : 1')
    onnx.save(model, tmp_path / "custom.onnx")
    assert run("custom.onnx", "--strict").returncode == 1
    assert not (tmp_path / "custom.opt.onnx").exists()
    assert "Unchecked" in run("custom.onnx").stdout
    assert (tmp_path / "custom.opt.onnx").exists()


def test_groups_are_listed(run):
    assert {"horizontal", "vertical"} <= set(run("--list-groups").stdout.split())


def test_any_two_files_can_be_compared(run, tmp_path):
    other = linear_chain(256)
    other.graph.node[-1].op_type = "Sub"
    onnx.save(other, tmp_path / "other.onnx")
    same, different = (
        run("model.onnx", "--compare", name, "--time-limit", "1")
        for name in ("model.onnx", "other.onnx")
    )
    assert (same.returncode, different.returncode) == (0, 1)
    assert "95% interval" in same.stdout
    assert "outputs differ" in different.stderr


def test_importing_and_help_load_no_heavy_library():
    heavy = {"onnx", "jax", "z3", "numpy", "torch"}
    script = f"import sys, optimizer.cli; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""

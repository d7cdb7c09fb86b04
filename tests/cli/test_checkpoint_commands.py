import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lightning_hsdp import read_checkpoint
from lightning_hsdp.cli.main import main
from tests.checkpoint.test_other_tools import FIXTURES
from tests.support import assert_equal

NAME = "my [best] run.ckpt"


@pytest.fixture
def saved(kind, monkeypatch):
    source = FIXTURES / "torch-2.13" / f"{kind}.ckpt"
    (shutil.copytree if source.is_dir() else shutil.copy)(source, NAME)
    monkeypatch.setenv("HOME", os.getcwd())
    return read_checkpoint(source)


def test_inspect_takes_paths_as_people_type_them(saved, kind, capsys):
    for path in (NAME, f"./{NAME}/", f"~/{NAME}", f"file://{os.getcwd()}/{NAME}"):
        assert main(["inspect", path, "--json"]) == 0
        facts = json.loads(capsys.readouterr().out)
        assert (facts["type"], facts["step"], facts["mesh"]) == (kind, 4, {"replicate": 2, "shard": 2})
        assert facts["model_bytes"] == sum(tensor.nbytes for tensor in saved["state_dict"].values())
    assert main(["inspect", NAME]) == 0
    assert "2 x 2 (replicate x shard)" in capsys.readouterr().out


def test_names_cannot_steer_the_terminal(capsys):
    torch.save({"state_dict": {"\x1b[2J[red]\n.weight": torch.ones(1)}}, "odd.ckpt")
    assert main(["inspect", "odd.ckpt"]) == 0
    assert main(["export", "odd.ckpt", "out", "--prefix=x"]) == 1
    printed = capsys.readouterr()
    assert r"\x1b[2J[red]\n" in printed.out and "\x1b" not in printed.out + printed.err


@pytest.mark.parametrize("command", [["verify"], ["consolidate", "out.ckpt"], ["export", "out"]], ids=lambda c: c[0])
def test_damage_is_a_failure_that_names_the_file(saved, command, capsys):
    file = Path(NAME) if Path(NAME).is_file() else next(Path(NAME).glob("__3*"))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    assert main([command[0], NAME, *command[1:]]) == 1
    assert f"{file.name} is damaged" in capsys.readouterr().err
    assert os.listdir() == [NAME]


def test_consolidate_writes_an_ordinary_file(saved):
    assert main(["consolidate", NAME, "~/new folder/one.ckpt"]) == 0
    assert main(["verify", "new folder/one.ckpt"]) == 0
    found = torch.load("new folder/one.ckpt")
    assert_equal(found["state_dict"], saved["state_dict"])
    assert_equal(found["optimizer_states"][0]["state"], saved["optimizer_states"][0]["state"])
    assert main(["consolidate", NAME, "new folder"]) == 1


def test_export_applies_prefix_and_dtype_and_replaces_an_earlier_one(saved):
    assert main(["export", NAME, "out/", "--max-shard-size=100B"]) == 0
    assert main(["export", NAME, "out/", "--prefix=blocks", "--dtype=bf16", "--max-shard-size=0.5 kB"]) == 0
    files = json.loads(Path("out/model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) == 3 and set(os.listdir("out")) == {*files.values(), "model.safetensors.index.json"}
    expected = {
        k.removeprefix("blocks."): v.bfloat16() for k, v in saved["state_dict"].items() if k.startswith("blocks.")
    }
    assert_equal({name: load_file(f"out/{file}")[name] for name, file in files.items()}, expected)


def test_a_missing_extra_says_what_to_install(saved, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    assert main(["export", NAME, "out"]) == 1
    assert "pip install safetensors" in capsys.readouterr().err

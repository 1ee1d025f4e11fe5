"""Two machines that share no disk: only the first has the adapter, and only it gets the result."""

import json
import shutil

import pytest
import torch

from tests.support import processes, tiny

# One program for all commands, as importing torch takes longer than they do. The hosts stay joined between them.
PROGRAM = """
import json, sys
import nhlora_hf.cli.main as cli
leave, cli.leave_processes = cli.leave_processes, lambda: None
for words in json.loads(sys.argv[1]):
    assert cli.main(words) == 0, words
leave()
"""


def test_two_hosts_match_one_process(run, cli, tmp_path, monkeypatch):
    folders = [tmp_path / name for name in ("first", "second", "alone")]
    for folder in folders:
        tiny.write_folder(folder / "photos", tiny.names("green", 3), 11)
        tiny.save_all(folder / "good/good", tiny.parts(15))
        (folder / "program.py").write_text(PROGRAM)
    for folder in folders[::2]:
        shutil.copytree(run / "task-003", folder / "v1")
    base = json.loads((run / "task-003/adapter_config.json").read_bytes())["base_model_name_or_path"]
    commands = [
        ["learn", "photos", "--adapter", "v1", "--output_dir", "v2", "--effort", "head", "--use_cpu"],
        ["learn", "good", "--normal", "good", "--base_model", base, "--output_dir", "normal", "--use_cpu"],
        ["predict", "v2", "photos", "--json"],
    ]
    first, second = processes.on_two_hosts(folders[:2], "program.py", json.dumps(commands))
    monkeypatch.chdir(folders[2])
    *_, alone = (cli(*words).out for words in commands)

    expected = [pytest.approx(json.loads(line), abs=2e-3) for line in alone.splitlines()]
    assert len(expected) == 33 and list(map(json.loads, first.splitlines()[-33:])) == expected
    assert "green" not in second and not (folders[1] / "v2").exists()
    ours, theirs = (processes.stored_tensors(folder / "normal") for folder in folders[::2])
    keys = [key for key in theirs if ":normal." in key]
    assert keys
    torch.testing.assert_close(
        {key: ours[key] for key in keys}, {key: theirs[key] for key in keys}, atol=1e-2, rtol=1e-3
    )

"""Runs the launchers on a PATH that holds stand-ins and basic tools, and no real cloud client."""

import dataclasses
import pathlib
import shutil
import subprocess

import pytest

LAUNCH = pathlib.Path(__file__).parents[2] / "launch"
STAND_INS = pathlib.Path(__file__).parent / "stand_ins"
TOOLS = (
    "awk bash cat cp date dirname env flock gzip ln mkdir mktemp mv rm sed sh sleep tail tar "
    "touch true wc"
)


@dataclasses.dataclass
class Shell:
    home: pathlib.Path
    environment: dict[str, str]

    def start(self, script, *arguments):
        return subprocess.Popen(
            [LAUNCH / script, *arguments],
            cwd=self.home,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, script, *arguments):
        process = self.start(script, *arguments)
        output, errors = process.communicate(timeout=120)
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


@pytest.fixture
def shell(tmp_path):
    programs = tmp_path / "bin"
    shutil.copytree(STAND_INS, programs)
    (programs / "python3").symlink_to("python")
    for tool in TOOLS.split():
        (programs / tool).symlink_to(shutil.which(tool))
    home = tmp_path / "my home"
    home.mkdir()
    (home / ".ssh").mkdir()
    (home / ".ssh/google_compute_engine").write_text("SHA256:mine")
    (home / "agent").write_text("256 SHA256:other a (ED25519)\n3072 SHA256:mine b (RSA)\n")
    (home / "mine.py").write_text("# my config\n")
    return Shell(home, {"PATH": str(programs), "HOME": str(home), "TMPDIR": str(tmp_path)})


@pytest.fixture
def awkward_arguments():
    return [
        "--config.data.root=two  words",
        "it's \"quoted\" & \\'escaped\\\\",
        "$(touch expanded) `touch expanded` $HOME; touch expanded",
        "line\nbreak\n",
        "*",
        "~",
        "",
        "größe",
    ]

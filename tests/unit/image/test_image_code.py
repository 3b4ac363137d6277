"""What of a user's project goes into an image."""

import subprocess

import pytest

from tpuflow.core.errors import InputError
from tpuflow.image import build

CODE = {"model.py", "lib/layers.py", "run.sh", "requirements.txt"}
NOT_CODE = {"sa-key.json", "prod.env", ".env", "customers.csv", "lib/vocabulary.txt", "a.ipynb"}
OUT_OF_REACH = {"results/runs/one/output/dump.py", "env/pyvenv.cfg", "env/site.py", ".old/a.py"}


def write(folder, names, text=""):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def project(tmp_path):
    write(folder := tmp_path / "project", CODE | NOT_CODE | OUT_OF_REACH)
    write(tmp_path, ["outside/keys.py"])
    (folder / "linked.py").symlink_to(tmp_path / "outside/keys.py")
    (folder / "linked").symlink_to(tmp_path / "outside")
    (folder / "disguised.py").symlink_to(folder / "sa-key.json")
    return folder


def in_image(project, *includes):
    context = project.parent / f"context-{len(list(project.parent.iterdir()))}"
    build.write_context(context, build.Code(project, includes, str(project / "results")))
    assert (context / "tpuflow/components/report/page.html").exists()
    files = (path for path in (context / "code").rglob("*") if not path.is_dir())
    return {str(path.relative_to(context / "code")) for path in files}


def test_only_code_goes_in_unasked(project, capsys):
    assert in_image(project) == CODE
    assert "sa-key.json" in capsys.readouterr().err.partition("Left out")[2]


def test_what_git_ignores_stays_out(project):
    names = ["local_settings.py", "lib/local_settings.py", "gen/a.py", "gen/keep.py", "lib/b.py"]
    write(project, [*names, "lib/deep/scratch/c.py", "scratch.py"])
    subprocess.run(["git", "init", "-q", project.parent], check=True)
    write(project.parent, [".gitignore"], "scratch/\n")
    write(project, [".gitignore"], "/local_settings.py\r\ngen/*\r\n!gen/keep.py\r\n")
    write(project, ["lib/.gitignore"], "b.py\n")
    ask = ["git", "ls-files", "--others", "--exclude-standard"]
    by_git = set(subprocess.check_output(ask, cwd=project, text=True).split())
    added = {"lib/local_settings.py", "gen/keep.py", "scratch.py"}
    assert in_image(project) == CODE | added <= by_git
    assert by_git & set(names) <= added


def test_what_docker_ignores_stays_out(project):
    write(project, ["tokens.py", "lib/tokens.py", "lib/test_a.py", "tools/a.sh", "tools/b.sh"])
    write(project, [".dockerignore"], "tokens.py\n**/test_*.py\n./tools\n!tools/b.sh\n")
    assert in_image(project) == CODE | {"lib/tokens.py", "tools/b.sh"}


def test_other_files_go_in_by_name_and_ignored_ones_by_their_exact_path(project):
    write(project, [".gitignore"], "sa-key.json\n")
    write(project, ["lib/sizes.json"])
    assert in_image(project, "*.json", "*.txt") == CODE | {"lib/sizes.json", "lib/vocabulary.txt"}
    assert in_image(project, "sa-key.json") == CODE | {"sa-key.json"}


@pytest.mark.parametrize(
    ("pattern", "message"), [("*.yml", "matches no file"), ("../outside/keys.py", "is outside")]
)
def test_a_pattern_that_brings_nothing_is_refused(project, pattern, message):
    with pytest.raises(InputError, match=message):
        in_image(project, pattern)


def test_a_password_among_the_requirements_is_refused_and_not_shown(project):
    write(project, ["requirements.txt"], "a @ git+ssh://git@example.com/a\n")
    assert in_image(project) == CODE
    write(project, ["requirements.txt"], "--extra-index-url https://me:s3cret@example.com/simple\n")
    with pytest.raises(InputError, match="has a password") as refusal:
        in_image(project)
    assert "s3cret" not in str(refusal.value)

import json

import pytest

from tpuflow.core.errors import InputError
from tpuflow.core.failure import Failure

RECORD = Failure(message="naïve", exit_status=2)


def test_a_manifest_comes_back_as_it_was(tmp_path):
    assert Failure.find(str(tmp_path / "a")) is None
    RECORD.write(str(tmp_path / "a"))
    assert Failure.find(str(tmp_path / "a")) == RECORD


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(json.loads(RECORD.to_bytes()) | {"format_version": 2}), "Upgrade tpuflow"),
        (json.dumps(json.loads(RECORD.to_bytes()) | {"format": "tpuflow.run"}), "holds a"),
        (RECORD.to_bytes().decode()[:40], "not a whole"),
    ],
)
def test_a_newer_foreign_or_cut_manifest_is_refused(tmp_path, content, message):
    (tmp_path / "a").write_text(content)
    with pytest.raises(InputError, match=message):
        Failure.read(str(tmp_path / "a"))

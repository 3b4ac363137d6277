"""The settings files that the manual shows."""

import re

from support.command import ROOT
from tpuflow.config.settings_file import load_settings


def settings_in_manual(name, folder, *changes):
    """Its relative paths start at `folder`."""
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    [text] = re.findall(rf"^```yaml\n(name: {name}\n.*?)^```", manual, re.MULTILINE | re.DOTALL)
    assert text.count("\n") < 15
    (folder / "settings.yaml").write_text(text)
    return load_settings(folder / "settings.yaml", changes)

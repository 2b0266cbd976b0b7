import re
import shlex
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fmdp_jax as fm
from fmdp_jax.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:<!-- file: (\S+) -->\n)?```(\w+)\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_runs_and_every_link_leads_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    text, names = page.read_text(encoding="utf-8"), {}
    for link in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / link).exists()
    for file, language, code in BLOCK.findall(text):
        if file:
            Path(file).write_text(code)
        elif language == "python":
            exec(code, names)
        else:
            for command, *arguments in (
                shlex.split(line, comments=True) for line in code.splitlines()
            ):
                if command == "make":
                    assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
                else:
                    assert command == "fmdp"
                    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0


def test_the_api_page_lists_every_public_name():
    modules = {"envs": fm.envs, "learners": fm.learners, "testing": fm.testing}
    public = set(fm.__all__) - set(modules)
    public |= {f"{prefix}.{name}" for prefix, module in modules.items() for name in module.__all__}
    assert public <= set(
        re.findall(r"`([\w.]+)`", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    )

import re
import shutil
import subprocess

import stepwatch
from stepwatch.web.cookbook import read_cookbook
from tests.support.programs import ROOT, need

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_readme_and_sql_examples_give_rows(site, monkeypatch):
    server = site.start()
    monkeypatch.setenv("STEPWATCH_URL", server.url)
    [example] = blocks(ROOT / "README.md", "python")
    exec(example, {"batches": ["ab", "cd", "ef"], "train": lambda batch: 0.5})
    server.settle()
    assert stepwatch.query("FROM steps WHERE job = 'resnet50'").num_rows == 3
    names = {}
    for example in blocks(ROOT / "docs" / "sql.md", "python"):
        exec(example, names)
    assert names["recent"].num_rows == names["rows"] == 3


def test_cookbook_page_shows_the_queries_that_are_tested():
    shown = [block.strip() for block in blocks(ROOT / "docs" / "cookbook.md", "sql")]
    assert shown == [recipe.sql for recipe in read_cookbook()]


def test_guide_publishes_from_another_language_with_the_schemas_alone(site, tmp_path):
    [program] = blocks(ROOT / "docs" / "wire.md", "js")
    (tmp_path / "publish.mjs").write_text(program)
    shutil.copytree(ROOT / "schemas", tmp_path / "schemas")
    install = [
        "install",
        "--silent",
        "--no-audit",
        "--no-fund",
        "--prefix",
        tmp_path,
        "protobufjs@7",
    ]
    subprocess.run([need("npm"), *install], check=True)
    server = site.start()
    subprocess.run([need("node"), "publish.mjs", server.url], check=True)
    server.settle()
    assert server.rows(
        "SELECT job, step, duration_ms, allocator FROM steps NATURAL JOIN step_memory"
    ) == [{"job": "ranker", "step": 7, "duration_ms": 12.5, "allocator": "host"}]


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^):#]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"

import re
import shutil
import subprocess

import stepwatch
from tests.support.programs import DATA, ROOT, need

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_readme_example_and_documented_queries_give_rows(site, monkeypatch):
    monkeypatch.setenv("STEPWATCH_URL", site.start().url)
    [example] = blocks(ROOT / "README.md", "python")
    exec(example, {"batches": range(3), "train": lambda batch: None})
    site.run("import", DATA / "cnn_bfc-train-step1.pb", "--job", "cnn")
    assert stepwatch.query("FROM steps WHERE job = 'resnet50'").num_rows == 3
    queries = blocks(ROOT / "docs" / "sql.md", "sql")
    assert queries
    for query in queries:
        assert stepwatch.query(query).num_rows, query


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

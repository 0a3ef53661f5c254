import re
import shutil
import subprocess

import stepwatch
from stepwatch.web.cookbook import read_cookbook, read_spark_queries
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
    in_spark = read_spark_queries()
    assert shown == [sql for r in read_cookbook() for sql in (r.sql, in_spark[r.name])]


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


def anchors(page):
    """As GitHub makes them from headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings_that_exist():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\(([^):]+)\)", page.read_text()):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in PAGES[1:]}


def test_design_names_source_files_and_folders_that_exist():
    named = re.findall(r"`([\w/]+(?:\.py|\.html|/))`", (ROOT / "docs" / "design.md").read_text())
    assert {"client/run.py", "web/dashboard/run/page.py"} <= set(named)
    source = ROOT / "services" / "stepwatch"
    assert [
        name for name in named if not (source / name).exists() and not (ROOT / name).exists()
    ] == []

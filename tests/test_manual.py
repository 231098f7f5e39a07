"""What the README and docs/ show must be true of the product."""

import ast
import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer

from stillhouse.recipe import Recipe, load_recipe
from stillhouse.recipe.cluster import Size
from stillhouse.recipe.section import Section
from stillhouse_jobs.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [text for page in PAGES for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(ROOT / "docs/recipe.py"))


def test_the_page_of_keys_is_what_make_docs_writes(generator):
    assert (ROOT / "docs/recipe.md").read_text() == "\n".join(generator["page"]())


def test_the_page_of_keys_leaves_none_out(generator):
    shown, sections = generator["SECTIONS"].values(), Section.__subclasses__()
    for section in {*sections, *(each for parent in sections for each in parent.__subclasses__())} - {Size}:
        assert any(issubclass(each, section) for each in shown), section
        headings = set(Recipe.model_fields) - {"name", "store"} if section is Recipe else {"kind"}
        assert section.model_fields.keys() - headings == generator["meanings"](section).keys()


def test_every_shipped_and_documented_recipe_loads(tmp_path):
    texts = [file.read_text() for file in ROOT.glob("jobs/**/*.yaml")]
    texts += [text for text in blocks("yaml") if text.startswith("name:")]
    assert len(texts) >= 15
    for text in texts:
        (tmp_path / "recipe.yaml").write_text(text)
        assert load_recipe(tmp_path / "recipe.yaml").data.train


def test_every_documented_command_parses():
    lines = [shlex.split(line, comments=True) for text in blocks("sh") for line in text.replace("\\\n", "").split("\n")]
    commands = [line[1:] for line in lines if line and line[0].endswith("stillhouse")]
    assert len(commands) >= 10
    for name, *arguments in commands:
        end = next((place for place, word in enumerate(arguments) if word in ("|", ">", "&&")), None)
        typer.main.get_command(app).commands[name].make_context(name, arguments[:end])


def test_every_documented_make_target_and_benchmark_exists():
    text = "".join(page.read_text() for page in PAGES)
    targets = set(re.findall(r"(?m)(?:^|`)make ([a-z0-9-]+)(?=`|$| +[A-Z#])", text))
    assert {"demo", "bench"} <= targets <= set(re.findall(r"(?m)^([a-z0-9-]+):", (ROOT / "Makefile").read_text()))
    assert set(re.findall(r"-m benchmarks\.(\w+)", text)) <= {file.stem for file in ROOT.glob("benchmarks/*.py")}


def test_documented_python_imports_what_exists():
    imports = [node for text in blocks("python") for node in ast.parse(text).body if isinstance(node, ast.ImportFrom)]
    assert any(node.module == "stillhouse.inference" for node in imports)
    exec(compile(ast.Module(imports, []), "docs", "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], link

"""Prints recipe.md from the schema: `make docs`."""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise

from stillhouse.recipe import action, cluster, data, evaluate, model, objectives, schema, train
from stillhouse.recipe.section import Section

SECTIONS: dict[str, type[Section]] = {
    "The top level": schema.Recipe,
    "`model`": model.Student,
    "`model.lora`": model.Lora,
    "`model.audio`": model.NewEars,
    "`data`": data.Data,
    "A source": data.Source,
    "A source's `mimicit`": data.MimicIt,
    "A source's `robot`": action.Robot,
    "`objective`, `kind` sft": objectives.Sft,
    "`objective`, `kind` distill": objectives.Distill,
    "`objective`, `kind` on_policy": objectives.OnPolicy,
    "`objective`, `kind` contrastive": objectives.Contrastive,
    "`objective.mine`": objectives.Mining,
    "`objective`, `kind` action": action.Action,
    "`objective.discrete`": action.Discrete,
    "`train`": train.Train,
    "`evaluate`": evaluate.Evaluate,
    "`evaluate.gate`": evaluate.Gate,
    "`cache`": schema.Cache,
    "`cluster`": cluster.Cluster,
}


def meanings(section: type[Section]) -> dict[str, str]:
    """Pydantic can read these docstrings too, but every command would then wait for it."""
    bodies = (ast.parse(inspect.getsource(each)).body[0].body for each in section.__mro__ if issubclass(each, Section))
    return {
        key.target.id: " ".join(text.value.value.split())
        for body in bodies
        for key, text in pairwise(body)
        if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def rows(section: type[Section]) -> Iterator[str]:
    """A key that has a heading of its own needs no docstring."""
    known = meanings(section)
    for key, field in section.model_fields.items():
        if key in known:
            yield f"| `{key}` | {'required' if field.is_required() else spelt(field.default)} | {known[key]} |"


def spelt(value: object) -> str:
    if value in (None, (), {}) or isinstance(value, Section):
        return ""
    return f"`{json.dumps(value)}`".replace('"', '"' if "\n" in str(value) else "")


def page() -> Iterator[str]:
    yield "# Recipe keys\n"
    yield "`make docs` writes this page from the schema. [Commands and recipes](commands.md) has an example.\n"
    for title, section in SECTIONS.items():
        yield f"## {title}\n"
        yield from [f"{section.__doc__}\n"] if section.__doc__ else []
        if lines := list(rows(section)):
            yield "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *lines, ""])


if __name__ == "__main__":
    print("\n".join(page()), end="")

"""A case against its reference."""

import json

import torch

from stillhouse.models.generation import generate
from tests.families.references import reference_for
from tests.support.families import HEARING, SETTINGS, TEXT_ONLY
from tests.support.rows import HEARD, MIXED, as_json
from tests.support.training import samples_of


class Case:
    """One family's model, with rows of no, one and several pictures, and of clips if it hears."""

    def __init__(self, family, folder, project, processor=None, rows=None):
        self.family, self.folder, self.project = family, folder, project
        rows = rows or (HEARD if family in HEARING else MIXED)
        self.rows = [{key: row[key] for key in ("messages", "images", "audios") if key in row} for row in rows]
        if family in TEXT_ONLY:
            self.rows = [
                {"messages": list(map(_without_pictures, row["messages"]))}
                | {k: row[k] for k in row.keys() & {"audios"}}
                for row in self.rows
            ]
        self._processor = processor or {}
        project.write("train.jsonl", as_json(self.rows))
        project.write("eval.jsonl", as_json(self.rows))
        model = {"path": str(folder), "dtype": "float32", "processor": SETTINGS.get(family, self._processor)}
        self.settings = [f"model={json.dumps(model)}", "objective.kind=sft"]

    def open(self, *settings):
        return self.project.open(*self.settings, *settings)

    def sequences(self, run):
        return [run.student.renderer.render(sample) for sample in samples_of(run)]

    def reference(self, folder=None):
        return reference_for(self.family, folder or self.folder, self._processor)


def _without_pictures(message):
    return message | {"content": [part for part in message["content"] if part["type"] != "image"]}


def logits_of(model, sequences):
    return [model.logits(hidden).detach() for hidden in model.hidden_states(sequences)]


def assert_same_logits(case, tolerance=1e-4):
    run, reference = case.open(), case.reference()
    sequences = case.sequences(run)
    ours = logits_of(run.student.load("float32", run.cache), sequences)
    theirs = [reference.logits(row)[sequence.scored] for row, sequence in zip(case.rows, sequences, strict=True)]
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=tolerance)


def assert_same_answers(case):
    run, reference = case.open(), case.reference()
    model = run.student.load("float32", run.cache, pack_tokens=150)
    ours = generate(model, [sequence.prompt() for sequence in case.sequences(run)], 12)
    with torch.no_grad():
        theirs = [reference.generate(row, 12, model.stop_tokens, model.banned_tokens) for row in case.rows]
    assert [c.ids for c in ours] == [[token for token in ids if token not in model.stop_tokens] for ids in theirs]

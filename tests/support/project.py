"""A user's folder, with a recipe, data and the command line."""

import json
import sys
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from safetensors.torch import load_file

from stillhouse.recipe import load_recipe
from stillhouse.runs.run import Run
from stillhouse_jobs.cli import main
from tests.support.ranks import Ranks
from tests.support.rows import plain_rows


class Project:
    def __init__(self, folder, model, capsys):
        self.folder, self.model, self._capsys = folder, model, capsys
        self.recipe, self.store = folder / "recipe.yaml", folder / "store"
        folder.mkdir()
        self.write("train.jsonl", plain_rows(10))
        self.write("eval.jsonl", plain_rows(5, first=100))
        recipe = {
            "name": "test",
            "store": "store",
            "model": {"path": str(model), "dtype": "float32", "lora": {"rank": 4}},
            "data": {"train": [{"path": "train.jsonl"}], "eval": [{"path": "eval.jsonl"}]},
            "objective": {"kind": "distill"},
            "train": {"epochs": 2, "batch_size": 4, "lr": 0.01},
            "evaluate": {"max_new_tokens": 6},
        }
        self.recipe.write_text(yaml.safe_dump(recipe))

    def write(self, name, rows, **options):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            columns = dict.fromkeys(key for row in rows for key in row)
            pq.write_table(pa.table({key: [row.get(key) for row in rows] for key in columns}), path, **options)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def open(self, *settings):
        return Run(load_recipe(self.recipe, settings))

    def arguments(self, command, *settings):
        return [*command.split(), str(self.recipe), *(part for setting in settings for part in ("--set", setting))]

    def __call__(self, command, *settings, expect=0):
        return self.command(self.arguments(command, *settings), expect)

    def command(self, arguments, expect=0):
        """Run a command in this process. An exception that would print a traceback fails the test."""
        self._capsys.readouterr()
        with patch.object(sys, "argv", ["stillhouse", *arguments]), pytest.raises(SystemExit) as end:
            main()
        self.answer, messages = self._capsys.readouterr()
        assert (end.value.code or 0) == expect, messages + self.answer
        return messages + self.answer

    def ranks(self, count, command, *settings, expect=0, seconds=90, **options):
        """Run a command as that many processes. All must exit with the same code."""
        codes, output = Ranks(self.arguments(command, *settings), count, **options).wait(seconds)
        assert codes == [expect] * count, output
        assert "Traceback" not in output, output
        return output

    def stopped(self, hook, command, *settings):
        """The exit code of one process, which `hook` sends a signal."""
        return Ranks(self.arguments(command, *settings), 1, hooks=[hook]).wait()[0][0]

    def run_folder(self, name="test"):
        return self.store / "runs" / name

    def lines(self, file, name="test"):
        return [json.loads(line) for line in (self.run_folder(name) / file).read_text().splitlines()]

    def report(self, name="test"):
        return json.loads((self.run_folder(name) / "report.json").read_text())

    def weights(self, name="test", file="model"):
        return load_file(self.run_folder(name) / f"model/{file}.safetensors")

    def shards(self):
        return sorted(self.store.glob("traces/*/*.parquet"))

"""The GPU check is only worth running if it works, and if it can fail."""

import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.gpu_check.__main__ import main
from benchmarks.gpu_check.parity import PARITY_SHAPE, check_parity
from benchmarks.random_model import save_random_model
from stillhouse.models import attention
from stillhouse.models.flops import TextFlops
from tests.support.rows import plain_rows
from tests.support.training import load, one_step, samples_of


@pytest.mark.release
def test_it_passes_on_a_cpu_and_prints_its_figures(capsys):
    assert main(["--allow-cpu", "--shape", "tiny", "--batch", "2", "--rows", "4", "--parts", "checks", "speed"]) == 0
    assert re.search(r"warm cache: .* [\d,]+ tokens.*MFU [\d.]+%, peak memory", capsys.readouterr().out)


def test_it_fails_when_samples_attend_to_each_other(tmp_path, monkeypatch):
    def leaky(self, layer, query, key, value, scale, window):
        return attention.grouped_attention(query, key, value, scale, is_causal=True)

    monkeypatch.setattr(attention.PackedAttention, "__call__", leaky)
    assert not check_parity(tmp_path, save_random_model(tmp_path / "m", PARITY_SHAPE), "bfloat16")


def test_counted_matrix_products_equal_torchs_counter(project):
    project.write("train.jsonl", [row | {"image": None} for row in plain_rows(4)])
    run = project.open("objective.kind=sft", "model.lora=null")
    model = load(run)
    with FlopCounterMode(display=False) as counter:
        one_step(run, model)
    sequences = list(map(model.renderer.render, samples_of(run)))
    attention_flops = 6 * 2 * 32 * sum(len(sequence) ** 2 for sequence in sequences)
    ours = TextFlops(model.renderer.family, model.decoder, model.head).of(sequences)
    assert ours == counter.get_flop_counts()["Global"][torch.ops.aten.mm] + attention_flops

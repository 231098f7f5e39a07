"""What can be known of the CUDA path without a GPU. `make gpu-check` runs the real one."""

import itertools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from stillhouse.models import attention, decoding, features
from stillhouse.models import model as model_module
from stillhouse.models.cache import FeatureCache
from stillhouse.models.placement import Placement
from tests.support.rows import MIXED, as_json
from tests.support.training import load, samples_of


@pytest.mark.filterwarnings("ignore:CUDA is not available")
@pytest.mark.parametrize("lora", ["{rank: 4}", "null"])
def test_a_pack_and_a_decoding_step_run_on_fake_cuda_tensors(project, monkeypatch, lora):
    """Fake tensors have a device, a shape and a type, and refuse to hand a value to the host."""
    project.write("train.jsonl", as_json(MIXED))
    run = project.open("objective.kind=sft", "model.dtype=bfloat16", f"model.lora={lora}")
    real = load(run)
    [pack] = real.packs(list(map(real.renderer.render, samples_of(run))))
    calls, kernel = [], attention.varlen_attn
    monkeypatch.setattr(attention, "varlen_attn", lambda *a, **k: calls.append(a[3]) or kernel(*a, **k))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: (9, 0))
    for module in (attention, features, model_module):
        monkeypatch.setattr(module, "to_device", lambda tensor, device: tensor.to(device))

    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        for module in real.network.modules():
            for store in (module._parameters, module._buffers):
                for name, tensor in store.items():
                    if tensor is not None:
                        store[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
                        store[name].requires_grad = tensor.requires_grad
        parts = real.renderer, real.network, real.dtype, FeatureCache(run.store, 0), Placement(torch.device("cuda"))
        model = model_module.Model(*parts, pack_tokens=999)
        cache = decoding.KeyValueCache(model, list(map(len, pack.sequences)))
        logits = model.logits(model.hidden(pack, cache.prefill(pack, 0)))
        embeddings = torch.empty(4, 1, 32, dtype=real.dtype, device="cuda")
        cache.advance()
        following = model.decode({"inputs_embeds": embeddings, "position_ids": cache.newest[:, None]}, cache.extend())
    assert (logits.device.type, logits.shape) == ("cuda", (len(pack.targets), 384))
    assert following.shape == embeddings.shape
    assert [(bounds.device.type, bounds.dtype) for bounds in calls] == [("cuda", torch.int32)] * 2


@pytest.mark.parametrize("window", [None, 3])
def test_the_variable_length_kernel_is_given_the_right_layout(monkeypatch, window):
    def by_its_documentation(query, key, value, bounds, _, longest, __, *, scale, window_size):
        assert (longest, key.shape) == (5, query.shape)
        left, right = (longest if side < 0 else side for side in window_size)
        band = torch.ones(longest, longest, dtype=torch.bool).triu(-left).tril(right)
        pieces = [[t[a:b].transpose(0, 1) for t in (query, key, value)] for a, b in itertools.pairwise(bounds)]
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs = [attend(q, k, v, band[: q.shape[1], : q.shape[1]], scale=scale) for q, k, v in pieces]
        return torch.cat(outputs, dim=1).transpose(0, 1)

    monkeypatch.setattr(attention, "varlen_attn", by_its_documentation)
    monkeypatch.setattr(attention, "to_device", lambda tensor, _: tensor)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    inputs = [torch.randn(1, heads, 8, 4) for heads in (6, 2, 2)]
    devices = map(torch.device, ("cuda", "cpu"))
    on_gpu, on_cpu = (attention.PackedAttention([3, 5], device, torch.bfloat16, [(3, 4, 7)]) for device in devices)
    torch.testing.assert_close(on_gpu(0, *inputs, 0.3, window), on_cpu(0, *inputs, 0.3, window))

    pictures = *[torch.randn(1, 2, 8, 4) for _ in range(3)], 0.3, torch.tensor([0, 3, 8]), 5
    expected = attention._within_bounds(*pictures)
    monkeypatch.setattr(attention, "_has_varlen", lambda *_: True)
    torch.testing.assert_close(attention._within_bounds(*pictures), expected)

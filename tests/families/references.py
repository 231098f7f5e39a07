"""Each family one row at a time in float32, without the library. Rows are `messages`, `images` and `audios`."""

import io
import json

import numpy as np
import soundfile
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn.functional import gelu, layer_norm, linear, rms_norm, silu
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    Qwen2_5OmniThinkerForConditionalGeneration,
    Qwen2Tokenizer,
)
from transformers.models.idefics import processing_idefics as stock

from tests.support.families import TEXT_ONLY


def reference_for(family, folder, processor):
    kind = {"bagel": Bagel, "idefics": Idefics, "llava": Llava, "gpt2": WithoutTemplate}.get(family, Stock)
    return kind(family, folder, processor)


def _images(row, messages):
    count = sum(part["type"] == "image" for message in messages for part in message["content"])
    return [Image.open(io.BytesIO(data)).convert("RGB") for data in row.get("images", ())][:count]


def _text(message):
    return "".join(part["text"] for part in message["content"])


class Stock:
    def __init__(self, family, folder, processor):
        auto = AutoModelForCausalLM if family in TEXT_ONLY else AutoModelForImageTextToText
        auto = Qwen2_5OmniThinkerForConditionalGeneration if family == "qwen2_5_omni" else auto
        self.model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").requires_grad_()
        self.processor = AutoProcessor.from_pretrained(folder, **processor)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.weights = dict(self.model.named_parameters())

    def inputs(self, row, turns=None):
        """Of the whole chat, or the generation prompt after some turns."""
        messages = row["messages"][:turns]
        text, images = self.text(messages, turns is not None), _images(row, messages)
        media = {"images": [images]} if images else {}
        if "audios" in row:
            media["audio"] = [soundfile.read(io.BytesIO(data), dtype="float32")[0] for data in row["audios"]]
        return dict(self.processor(text=[text], return_tensors="pt", **media))

    def text(self, messages, is_prompt):
        if self.processor is self.tokenizer:
            messages = [message | {"content": _text(message)} for message in messages]
        return self.processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=is_prompt)

    def ids(self, row, turns=None):
        return self.inputs(row, turns)["input_ids"][0].tolist()

    def logits(self, row):
        return self.model(**self.inputs(row)).logits[0]

    def generate(self, row, limit, stops, banned):
        inputs, padding = (
            self.inputs(row, -1),
            range(len(self.tokenizer), self.model.get_output_embeddings().out_features),
        )
        options = {"max_new_tokens": limit, "eos_token_id": stops, "suppress_tokens": [*banned, *padding] or None}
        return self.model.generate(**inputs, do_sample=False, **options)[0, inputs["input_ids"].shape[1] :].tolist()


class Llava(Stock):
    def text(self, messages, is_prompt):
        def ended(message):
            return message | {"content": [{"type": "text", "text": _text(message) + "</s>"}]}

        return super().text([ended(m) if m["role"] == "assistant" else m for m in messages], is_prompt)


class WithoutTemplate(Stock):
    def text(self, messages, is_prompt):
        forms = {"system": "{} ", "user": "User:{}", "assistant": " GPT:{}<|endoftext|>"}
        return "".join(forms[message["role"]].format(_text(message)) for message in messages) + " GPT:" * is_prompt


class Idefics(Stock):
    def inputs(self, row, turns=None):
        """The processor puts a picture's tokens between the texts around it, but trims those. So they are ours."""
        messages, lines = row["messages"][:turns], []
        for message in messages:
            parts = [
                part.get("text", "<fake_token_around_image><image><fake_token_around_image>")
                for part in message["content"]
            ]
            space = " " * ("text" in message["content"][0])
            opening = f"{message['role'].capitalize()}:{space}"
            lines.append(
                "".join(parts) if message["role"] == "system" else f"{opening}{''.join(parts)}<end_of_utterance>"
            )
        text = "\n".join(lines) + ("</s>" if turns is None else "\nAssistant:")
        inputs = dict(self.processor(text=[text], return_tensors="pt"))
        if images := _images(row, messages):
            latest, _ = stock.image_attention_mask_for_packed_input_ids(inputs["input_ids"], self.tokenizer, "pt")
            inputs["image_attention_mask"] = stock.incremental_to_binary_attention_mask(latest, "pt", len(images))
            inputs["pixel_values"] = self.processor.image_processor(images, return_tensors="pt")[None]
        return inputs


class Bagel:
    """A plain forward pass with a dense mask, straight from the published tensors."""

    def __init__(self, _, folder, __):
        self.weights = {name: tensor.requires_grad_() for name, tensor in load_file(folder / "ema.safetensors").items()}
        self.tokenizer = Qwen2Tokenizer.from_pretrained(folder)
        self._config = json.loads((folder / "llm_config.json").read_text())

    def ids(self, row, turns=None):
        return [token for tokens, _ in self._segments(row, turns) for token in tokens]

    def logits(self, row):
        return self._forward(self._segments(row, None))

    def generate(self, row, limit, stops, banned):
        segments = self._segments(row, -1)
        written = segments[-1][0]
        while len(written) <= limit and (len(written) == 1 or written[-1] not in stops):
            logits = self._forward(segments)[-1, : len(self.tokenizer)]
            written.append(int(logits.index_fill(0, torch.tensor(banned), -torch.inf).argmax()))
        return written[1:]

    def _segments(self, row, turns):
        messages, segments = row["messages"][:turns], []
        images = iter(_images(row, messages))
        for part in (part for message in messages for part in message["content"]):
            if part["type"] == "text":
                segments.append(([1, *self.tokenizer.encode(part["text"]), 2], None))
            else:
                features = self._see(next(images))
                segments.append(([3, *[5] * len(features), 4], features))
        return segments + ([] if turns is None else [([1], None)])

    def _linear(self, name, hidden):
        return linear(hidden, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _see(self, image):
        width, height = image.size
        for scale in (max(min(32 / max(image.size), 1), 12 / min(image.size)), None):
            scale = scale or min(1, 32 / max(width, height))
            width, height = (max(4, round(round(side * scale) / 4) * 4) for side in (width, height))
        pixels = (np.asarray(image.resize((width, height), Image.Resampling.BICUBIC), np.float32) / 255 - 0.5) / 0.5
        corners = [(row, column) for row in range(height // 4) for column in range(width // 4)]
        patches = torch.tensor(np.stack([pixels[4 * r : 4 * r + 4, 4 * c : 4 * c + 4].ravel() for r, c in corners]))
        places, top = [8 * row + column for row, column in corners], "vit_model.vision_model"

        def norm(name, hidden):
            return layer_norm(hidden, [16], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], 1e-6)

        hidden = self._linear(f"{top}.embeddings.patch_embedding", patches)
        hidden = hidden + self.weights[f"{top}.embeddings.position_embedding.weight"][places]
        for layer in (f"{top}.encoder.layers.{number}" for number in range(2)):
            normed = norm(f"{layer}.layer_norm1", hidden)
            q, k, v = (_heads(self._linear(f"{layer}.self_attn.{name}_proj", normed)) for name in "qkv")
            hidden = hidden + self._linear(f"{layer}.self_attn.out_proj", _attend(q, k, v, torch.tensor(True)))
            inner = gelu(self._linear(f"{layer}.mlp.fc1", norm(f"{layer}.layer_norm2", hidden)), approximate="tanh")
            hidden = hidden + self._linear(f"{layer}.mlp.fc2", inner)
        inner = gelu(self._linear("connector.fc1", norm(f"{top}.post_layernorm", hidden)), approximate="tanh")
        return self._linear("connector.fc2", inner) + self.weights["vit_pos_embed.pos_embed"][places]

    def _forward(self, segments):
        top, pieces, positions, blocks = "language_model.model", [], [], []
        for number, (tokens, features) in enumerate(segments):
            embedded, start = self.weights[f"{top}.embed_tokens.weight"][tokens], max(positions, default=-1) + 1
            is_text = features is None
            pieces.append(embedded if is_text else torch.cat([embedded[:1], features, embedded[-1:]]))
            positions += range(start, start + len(tokens)) if is_text else [start] * len(tokens)
            blocks += [torch.nan if is_text else number] * len(tokens)
        hidden, blocks = torch.cat(pieces), torch.tensor(blocks)
        visible = torch.ones(len(hidden), len(hidden), dtype=torch.bool).tril() | (blocks[:, None] == blocks)
        angles = torch.tensor(positions)[:, None] * self._config["rope_theta"] ** (-torch.arange(4) / 4)

        def norm(name, values):
            return rms_norm(values, values.shape[-1:], self.weights[f"{name}.weight"], self._config["rms_norm_eps"])

        def rotated(values):
            turned = torch.complex(*values.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
            return torch.cat([turned.real, turned.imag], -1)

        for layer in (f"{top}.layers.{number}" for number in range(2)):
            normed = norm(f"{layer}.input_layernorm", hidden)
            q, k, v = (_heads(self._linear(f"{layer}.self_attn.{name}_proj", normed)) for name in "qkv")
            q, k = rotated(norm(f"{layer}.self_attn.q_norm", q)), rotated(norm(f"{layer}.self_attn.k_norm", k))
            mixed = _attend(q, k.repeat_interleave(2, 0), v.repeat_interleave(2, 0), visible)
            hidden = hidden + self._linear(f"{layer}.self_attn.o_proj", mixed)
            normed = norm(f"{layer}.post_attention_layernorm", hidden)
            inner = silu(self._linear(f"{layer}.mlp.gate_proj", normed)) * self._linear(f"{layer}.mlp.up_proj", normed)
            hidden = hidden + self._linear(f"{layer}.mlp.down_proj", inner)
        return self._linear("language_model.lm_head", norm(f"{top}.norm", hidden))


def _heads(values):
    return values.unflatten(-1, (-1, 8)).transpose(0, 1)


def _attend(query, key, value, visible):
    weights = (query @ key.mT / 8**0.5).masked_fill(~visible, -torch.inf).softmax(-1)
    return (weights @ value).transpose(0, 1).flatten(1)

"""Plain transformers, one row at a time, in float32. Nothing here comes from the library under test."""

import copy
import io

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

INTRO, TRANSITION = "\nUse these hints without mentioning them:\n", "\nNow answer the question yourself."


def with_hints(row):
    """The row as its teacher sees it. Every row here has the hints' place after all images of that turn."""
    hints = [{"type": "image"} for _ in row.get("teacher_images", ())]
    hints += [{"type": "text", "text": row["teacher_text"]}] if "teacher_text" in row else []
    if not hints:
        return row
    messages, images = copy.deepcopy(row["messages"]), list(row.get("images", ()))
    opening = next(message["content"] for message in messages if message["role"] == "user")
    before = opening.count({"type": "image"})
    images[before:before] = row.get("teacher_images", ())
    opening += [{"type": "text", "text": INTRO}, *hints, {"type": "text", "text": TRANSITION}]
    return {"messages": messages, "images": images}


class Reference:
    def __init__(self, folder, **processor):
        self.processor = AutoProcessor.from_pretrained(folder, **processor)
        self.model = AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        self.tokenizer = self.processor.tokenizer

    def inputs(self, row, turns=None):
        """Of the whole chat, or the generation prompt after some turns."""
        messages = row["messages"][:turns]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=turns is not None)
        count = sum(message["content"].count({"type": "image"}) for message in messages)
        images = [Image.open(io.BytesIO(data)).convert("RGB") for data in row.get("images", ())][:count]
        return self.processor(text=text, images=[images] if images else None, return_tensors="pt")

    def supervised(self, row):
        """The places of the target tokens: from each generation prompt's end through the end token."""
        ids, places = self.inputs(row)["input_ids"][0].tolist(), []
        for turn, message in enumerate(row["messages"]):
            if message["role"] == "assistant":
                start = self.inputs(row, turn)["input_ids"].shape[1]
                places += range(start, ids.index(self.tokenizer.eos_token_id, start) + 1)
        return torch.tensor(places)

    def scored(self, row):
        """Logits and targets."""
        inputs, places = self.inputs(row), self.supervised(row)
        return self.model(**inputs).logits[0, places - 1], inputs["input_ids"][0, places]

    def log_probs(self, row, temperature=1.0):
        return (self.scored(row)[0][:, : len(self.tokenizer)] / temperature).log_softmax(-1)

    def loss(self, rows):
        logits, targets = map(torch.cat, zip(*map(self.scored, rows), strict=True))
        return torch.nn.functional.cross_entropy(logits, targets)

    def generate(self, row, limit, least=0):
        inputs = self.inputs(row, -1)
        banned = [self.processor.image_token_id, *range(len(self.tokenizer), self.model.lm_head.out_features)]
        output = self.model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=limit,
            min_new_tokens=least,
            suppress_tokens=banned,
            eos_token_id=self.tokenizer.eos_token_id,
        )
        return output[0, inputs["input_ids"].shape[1] :].tolist()


def kl(log_p, log_q):
    return (log_p.exp() * (log_p - log_q)).sum(-1)

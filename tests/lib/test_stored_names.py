"""Stores written by a release must keep working, so what names their objects and orders their rows is pinned."""

import hashlib

import numpy as np

from stillhouse.data.images import Picture
from stillhouse.data.plan import Plan
from stillhouse.data.sample import Image, Sample, Text, Turn


def test_a_samples_digest():
    sample = Sample((Turn("user", (Image(Picture(b"x"), True), Text("é"))), Turn("assistant", (Text("a"),))), id="any")
    picture = hashlib.sha256(b"x").hexdigest()
    spelt = f'[[["user", [["image", "{picture}", true], ["text", "\\u00e9", false]]], '
    spelt += '["assistant", [["text", "a", false]]]]]'
    assert sample.digest() == hashlib.sha256(spelt.encode()).hexdigest()[:32]


def test_the_order_of_rows():
    seed, epoch = 7, 1
    segments = np.random.RandomState([seed, epoch]).permutation(3)
    rows = [(segment, row) for segment in segments for row in range(4)]
    assert Plan([4, 4, 4], 12, seed).picks(2) == [
        rows[i] for i in np.random.RandomState([seed, epoch, 1]).permutation(12)
    ]

import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.data.search import Decision, Move
from stillhouse.evaluation.paired import Paired
from stillhouse.evaluation.search import angle_between, grade
from stillhouse.evaluation.transcripts import word_errors

DIRECTIONS = st.tuples(st.integers(-720, 720), st.integers(-90, 90))
WORDS = st.lists(st.sampled_from(["a", "b", "cat", "dog"]), min_size=1, max_size=12).map(" ".join)


@given(DIRECTIONS, DIRECTIONS)
def test_the_angular_error_is_the_angle_between_two_unit_vectors(first, second):
    yaw, pitch = np.radians([first, second]).T
    vectors = np.stack([np.cos(pitch) * np.cos(yaw), np.cos(pitch) * np.sin(yaw), np.sin(pitch)], 1)
    expected = np.degrees(np.arccos((vectors[0] @ vectors[1]).clip(-1, 1)))
    assert angle_between(first, second) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("output", "yaw", "pitch", "succeeds"),
    [
        ("submit(330,20)", (350, 10), (-5, 5), True),
        ("submit(-30,-20)", (350, 10), (-5, 5), True),
        ("submit(31,0)", (350, 10), (-5, 5), False),
        ("submit(0,21)", (350, 10), (-5, 5), False),  # The pitch counts where the yaw wraps too.
        ("submit(49,-39)", (310, 50), (-40, 40), True),
        ("submit(180,0)", (310, 50), (-40, 40), False),
        ("submit(10,80)", (358, 2), None, True),
        ("submit(11,0)", (358, 2), None, False),
        ("<think>there</think><answer>submit(30, 20)</answer>", None, None, True),
        ("rotate(0,0)", None, None, False),
    ],
)
def test_success_is_a_submit_within_the_widened_intervals(output, yaw, pitch, succeeds):
    _, correct, sums = grade(output, Decision("object", (0, 0), Move("submit", 0, 0), yaw, pitch))
    assert correct == succeeds and sums["success_rate"] == (succeeds, 1) and sums["valid_action_rate"] == (True, 1)


def test_turns_are_compared_by_where_they_lead_and_an_invalid_action_is_as_far_off_as_can_be():
    decision = Decision("object", (350, 80), Move("rotate", 20, 30), None, None)
    assert grade("rotate(-340,10)", decision)[1:] == (True, {"valid_action_rate": (1, 1), "angular_error": (0, 1)})
    assert grade("left", decision) == (None, False, {"valid_action_rate": (0, 1), "angular_error": (180, 1)})


@given(WORDS, WORDS)
def test_the_word_error_rate_equals_jiwers(output, reference):
    errors, words = word_errors(output.upper() + "!", reference.replace(" ", ",  "))
    assert errors / words == pytest.approx(jiwer.wer(reference, output))


def test_a_metric_that_only_some_rows_have_is_compared_on_those():
    paired = Paired()
    for row in range(30):
        first, second = ({"wer": (errors, 4)} if row % 10 == 0 else {} for errors in (3, 1))
        paired.add({"accuracy": (1, 1)} | first, {"accuracy": (1, 1)} | second)
    assert paired.differences()["wer"] == {"difference": 0.5, "interval": [0.5, 0.5]}

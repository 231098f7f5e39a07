import numpy as np
import pytest

from stillhouse.evaluation.metrics import bootstrap_interval
from stillhouse.evaluation.scoring import grade

CHOICES = "Which animal?\nA. a cat\nB. dog\nC) 12"


@pytest.mark.parametrize(
    ("output", "reference", "question", "right"),
    [
        (" Eastern  EUROPE.", "eastern europe", "", True),
        ("Europe", "Eastern Europe", "", False),
        ("Answer: yes!", "Yes", "", True),
        ("<answer>1</answer> no, <answer> 2. </answer>", "2", "", True),
        ("<think>x</think><answer>2</answer>", "<think>y</think>\n<answer>2</answer>", "", True),
        ("1,200.0", "1200", "", True),
        ("45%", "45", "", True),
        ("-5", "5", "", False),
        (".5", "5", "", False),
        ("1,2", "12", "", False),
        ("104", "100", "", False),
        ("12345678901234567890", "12345678901234567891", "", False),
        ("(B)", "B", "", True),
        ("The answer is B.", "(B)", "", True),
        ("B. dog", "B", CHOICES, True),
        ("Dog.", "B", CHOICES, True),
        ("B", "dog", CHOICES, True),
        ("C", "B. dog", CHOICES, False),
        ("A dog", "A", CHOICES, False),
        ("A or B", "A", CHOICES, False),
        ("(A) or (B)", "A", CHOICES, False),
        ("A. or B.", "A", CHOICES, False),
        ("B. It barks and a cat does not.", "B", CHOICES, True),
        ('**Answer:** "Yes".', "yes", "", True),
        ("7", "007", "", False),
        ("0.50", ".5", "", True),
        ("E. faecalis", "E. coli", "", False),
        ("?", "?", "", True),
    ],
)
def test_matching(output, reference, question, right):
    assert grade(output, reference, question, 0)[1] is right


@pytest.mark.parametrize(
    ("output", "reference", "right"),
    [("105", "100", True), ("94.9", "100", False), ("-96", "-100", True), ("0.01", "0", False)],
)
def test_numeric_tolerance(output, reference, right):
    assert grade(output, reference, "", 0.05)[1] is right


@pytest.mark.parametrize(("output", "reference"), [("", "2"), ("2", "<answer>2</answer>"), ("<answer>2", "2")])
def test_an_output_without_an_answer_is_unparsed_and_wrong(output, reference):
    assert grade(output, reference, "", 0) == (None, False)


@pytest.mark.parametrize(("correct", "rows"), [(30, 200), (500, 1000), (0, 10)])
def test_the_interval_equals_resampling_rows(correct, rows):
    resamples = np.random.default_rng(0).choice(np.arange(rows) < correct, (4000, rows)).mean(axis=1)
    assert bootstrap_interval(correct, rows) == pytest.approx(np.quantile(resamples, [0.025, 0.975]), abs=0.006)

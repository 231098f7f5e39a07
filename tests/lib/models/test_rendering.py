from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.data.formats import parse_row
from stillhouse.data.images import Picture
from stillhouse.errors import RowError
from stillhouse.models.files import find_model
from stillhouse.models.loading import Pretrained
from stillhouse.recipe.data import Source
from stillhouse.store import LocalPath
from tests.support.reference import INTRO, TRANSITION, Reference, with_hints
from tests.support.rows import MIXED, png

REAL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def sample_of(row):
    return parse_row(row, Source(path="x"), LocalPath(Path("/")), hints=True)


def opened(path, **processor):
    return Pretrained(find_model(str(path), None, "model.path"), processor)


@pytest.fixture(scope="module")
def renderer(tiny):
    return opened(tiny).renderer


@pytest.mark.parametrize("splitting", [False, True])
@pytest.mark.parametrize("model", ["tiny", pytest.param(REAL, marks=pytest.mark.release)])
def test_tokens_equal_the_processors(tiny, model, splitting):
    path = tiny if model == "tiny" else model
    renderer = opened(path, do_image_splitting=splitting).renderer
    reference = Reference(path, do_image_splitting=splitting)
    for row in MIXED:
        sample = sample_of(row)
        for view, plain in ((sample.student_view(), row), (sample.teacher_view(INTRO, TRANSITION), with_hints(row))):
            sequence = renderer.render(view)
            assert sequence.ids.tolist() == reference.inputs(plain)["input_ids"][0].tolist()
            assert (sequence.scored + 1).tolist() == reference.supervised(plain).tolist()
            assert (
                sequence.ids[: len(sequence.prompt())].tolist() == reference.inputs(plain, -1)["input_ids"][0].tolist()
            )


@pytest.mark.parametrize("processor", [{}, {"size": {"longest_edge": 70}}, {"do_resize": False}])
def test_every_shape_gets_a_slot_for_each_embedding(tiny, processor):
    family = opened(tiny, do_image_splitting=True, **processor).family

    @given(st.integers(4, 150), st.integers(4, 150))
    def check(width, height):
        picture = Picture(png(0, (width, height)))
        assert family.expand(picture).count(family.marker) == 4 * len(family.pixels(picture))

    check()


PIECES = st.sampled_from(["<image>", "<end_of_utterance>", "<s>", "<", "image>", " ", "\n", "a", "漢", "{{ 1 }}"])
TRICKY = st.lists(PIECES, min_size=1, max_size=8).map("".join).filter(str.strip)


@given(TRICKY, TRICKY, st.booleans())
def test_text_stays_text_and_a_picture_changes_no_target(renderer, question, answer, pictured):
    question = f"({question})"  # A marker at its very start or end would place the picture.
    row = {"question": question, "answer": answer, "image": png(0) if pictured else None}
    sequence, family = renderer.render(sample_of(row)), renderer.family
    assert renderer.decode(sequence.targets) == f" {answer}"
    assert sequence.targets[-1] == family.end_token
    assert question in renderer.decode(sequence.ids[: sequence.prompt_length])
    assert (sequence.ids == family.image_token).sum() == 4 * pictured
    assert (sequence.ids == family.end_token).sum() == 2


@pytest.mark.parametrize(
    ("reply", "answer"), [("red", " red"), ("<answer>1</answer> no: <answer>the square</answer>", "the square")]
)
def test_the_answer_span(renderer, reply, answer):
    sequence = renderer.render(sample_of({"question": "<answer>x</answer>", "answer": reply}))
    assert renderer.decode(sequence.targets[sequence.answer], special_tokens=True) == answer


def test_a_row_fits_whole_or_is_refused(renderer):
    sample = sample_of({"image": png(0), "question": "q", "answer": "the square is red"})
    length = len(renderer.render(sample).ids)
    assert len(renderer.render(sample, length).ids) == length
    for limit in range(4, length):  # Inside the picture, the question and the answer.
        with pytest.raises(RowError, match=f"has {length} tokens, but data.max_length is {limit}"):
            renderer.render(sample, limit)
    with pytest.raises(RowError, match="reads at most 4,096"):
        renderer.render(sample_of({"question": "x" * 10**7, "answer": "a"}))


def test_answers_that_are_only_context_are_no_targets(renderer):
    first, second, third = (
        [{"role": "user", "content": "?"}, {"role": "assistant", "content": word}] for word in "abc"
    )
    unweighted = [first[0], first[1] | {"weight": 0}, *second, third[0], third[1] | {"loss": False}]
    whole = sample_of({"messages": first + second})
    for row in ({"messages": unweighted}, {"prompt": first + second[:1], "completion": second[1:]}):
        sequence = renderer.render(sample_of(row).student_view())
        assert (renderer.decode(sequence.targets), sequence.ids.tolist()) == (" b", renderer.render(whole).ids.tolist())
        assert sample_of(row).digest() != whole.digest()

"""Two tokens are one node of a prefix tree, or of a sample's branches, only if the images before them are equal too."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megalign import Image, ImageSpan, Sample, UserError
from megalign.engine.tree import build_tree

IMAGE_TOKEN, WIDTH = 9, 3
IMAGES = {name: Image(name.encode() * 16, (1, 1), None, b"") for name in "AB"}
IMAGES["a"] = Image(IMAGES["A"].digest, (1, 1), 5, b"")
# An item is a token id or the name of an image. An image token may also stand alone, as a sampled one does.
sequences = st.lists(st.sampled_from([1, 2, IMAGE_TOKEN, *IMAGES]), max_size=5).map(lambda items: [1, *items])


def sample_of(items):
    tokens, spans = [], []
    for item in items:
        if item in IMAGES:
            spans.append(ImageSpan(IMAGES[item], len(tokens), len(tokens) + WIDTH))
        tokens += [IMAGE_TOKEN] * WIDTH if item in IMAGES else [item]
    return Sample(tokens, np.zeros(len(tokens)), images=spans)


def contents(tokens, spans):
    """Return each token's id, or its image and its place in it."""
    found = list(tokens)
    for span in spans:
        found[span.start : span.stop] = [(span.image, index) for index in range(span.stop - span.start)]
    return found


@given(st.lists(sequences, min_size=1, max_size=6))
def test_a_tree_stores_each_distinct_prefix_once(rows):
    samples = list(map(sample_of, rows))
    tree, wanted = build_tree(samples, True, 1), [contents(each.tokens, each.images) for each in samples]
    stored = contents(tree.tokens, tree.images)
    assert [[stored[index] for index in path] for path in tree.paths] == wanted
    assert len(stored) == len({tuple(each[: length + 1]) for each in wanted for length in range(len(each))})


@given(st.lists(sequences, min_size=1, max_size=4))
def test_a_sample_gives_back_the_images_of_its_branches(rows):
    branches = [sample_of([*items, 3 + number]) for number, items in enumerate(rows)]
    found = Sample.from_branches(branches).with_values(reward=1).branches()
    assert [contents(each.tokens, each.images) for each in found] == [contents(b.tokens, b.images) for b in branches]


def test_truncation_drops_an_image_whole():
    sample = sample_of([1, "A", 2, "B", 2])
    assert [len(sample.truncated(limit).tokens) for limit in range(1, 10)] == [1, 1, 1, 4, 5, 5, 5, 8, 9]
    assert [len(sample.truncated(limit).images) for limit in (3, 4, 7, 8)] == [0, 1, 1, 2]


def test_the_digest_depends_on_the_image_and_its_resolution():
    assert len({sample_of([1, name]).digest() for name in IMAGES} | {sample_of([1, 9, 9, 9]).digest()}) == 4


@pytest.mark.parametrize(
    ("spans", "forks", "message"),
    [([(3, 6)], (), "in order"), ([(1, 3), (2, 4)], (), "in order"), ([(1, 3)], [(4, 2)], "fork inside")],
)
def test_misplaced_images_are_refused(spans, forks, message):
    with pytest.raises(UserError, match=message):
        Sample([1] * 5, [0] * 5, forks=forks, images=[ImageSpan(IMAGES["A"], *span) for span in spans])

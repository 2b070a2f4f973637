"""Tests the properties of the pairs of questions that videos exchange."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep.questions.negatives import PositiveQuestion, pair_negative_questions


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sets(st.sampled_from("abcdefgh"), min_size=1, max_size=3), max_size=10))
def test_pair_negative_questions_finds_a_maximal_valid_matching(concept_sets):
    concepts_by_video = {str(index): concepts for index, concepts in enumerate(concept_sets)}
    # The text of each question is its only concept.
    positives = [
        PositiveQuestion(video_id, concept, frozenset(concept), ())
        for video_id, concepts in concepts_by_video.items()
        for concept in sorted(concepts)
    ]
    paired_positives = set()
    negatives = []
    for first, second in pair_negative_questions(positives, concepts_by_video, seed=0):
        paired_positives.update((first, second))
        negatives += [(first.video, second.question), (second.video, first.question)]
    assert len(paired_positives) == len(set(negatives)) == len(negatives)
    assert not any(question in concepts_by_video[video_id] for video_id, question in negatives)

    def can_add_negative(video_id, question):
        return question not in concepts_by_video[video_id] and (video_id, question) not in negatives

    for first, second in itertools.combinations(set(positives) - paired_positives, 2):
        assert not (
            can_add_negative(first.video, second.question)
            and can_add_negative(second.video, first.question)
        )

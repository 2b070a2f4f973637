"""Generates question-answer pairs from video descriptions, with rules over a dependency parse.

Zeng et al. (2017) use the question generator of Heilman and Smith. This package implements its
three steps, `simplify`, `transform` and `rank`, with vidsift's own rules. `parser` runs first, and
`negatives` then adds questions whose answer is "no". `generate` runs the whole pipeline.

The rules use spaCy's English labels: `pos_` is a Universal POS tag such as "NOUN", `tag_` is a Penn
Treebank tag such as "VBG", and `dep_` is a dependency relation such as "nsubj". `spacy.explain`
defines each label.
"""

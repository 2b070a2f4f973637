"""Video question answering from automatically generated question-answer pairs.

The package implements Zeng et al., "Leveraging Video Descriptions to Learn Video Question
Answering" (AAAI 2017). The paper's sections have no numbers, so docstrings cite them by title.
Multiple choice, evidence, long videos, the model `attend` and the method `sift` are vidsift's own.

A "pair" is one label: a question about a video, with its answer.
"""

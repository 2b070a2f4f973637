"""Training methods for noisy question-answer pairs, and synthetic noise to evaluate them on.

`self_paced` is the method of Zeng et al. `sift`, which uses `consistency`, is vidsift's own.
"""

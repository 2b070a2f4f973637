"""Methods for training on noisy moment labels: Vid-Morp's ReCorrect and vidsift's `sift`."""

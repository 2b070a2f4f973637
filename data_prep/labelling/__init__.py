"""Pseudo-labels and zero-shot answers from a multimodal model that sees a grid of numbered frames.

The labeling procedure is that of Vid-Morp (section 3.2).
"""

"""Frozen text and video encoders, reimplemented in JAX and loaded from their original checkpoints.

| modules | purpose |
|---|---|
| `names`, `registry` | the encoders' names and defaults, and lookups by name, without JAX |
| `text`, `video` | `TextEncoder` and `FrameEncoder`, which return unit vectors |
| `hub`, `weights` | downloading a model, and converting its tensors to Flax parameters |
| `settings` | reading the JSON files of a model's directory |
| `transformer`, `text_towers`, `image_towers`, `pixels` | the architectures |
| `image_preprocessing`, `data_parallel` | resizing frames, and sharding batches over devices |

`background.txt` has generic sentences, whose embeddings are the reference for scoring a query.
"""

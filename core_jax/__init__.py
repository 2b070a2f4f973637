"""The code that all tasks share: datasets, batches, layers, the trainer and the train step.

To add a task, start with `core_jax.task`. To add a training method, start with `core_jax.trainer`.
To add a model, start with `core_jax.batch` and `core_jax.layers`.
"""

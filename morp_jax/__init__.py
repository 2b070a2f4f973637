"""Video moment retrieval from noisy labels, following Vid-Morp (Bao et al., 2024).

A label is a text query with one or more windows, which are (start, end) times in its video. A model
scores candidate spans for the query. `morp_jax.task` connects this package to the trainer.

| Vid-Morp | module |
|---|---|
| ReCorrect (section 4.1) | `methods.recorrect` |
| Semantics-guided refinement (section 4.1.1) | `methods.similarity`, `refinement` |
| Memory consensus correction (section 4.1.2) | `consensus` |
| The SimBase network and its loss | `models.simbase`, `loss` |
| Fine-tuning settings (section 4.2) | `vidsift.configs.moments` |
| Metrics (section 5.1) | `metrics` |
| Hyperparameters (section 5.2) | `defaults` |
"""

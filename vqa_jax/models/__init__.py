"""Video QA models, each of which maps a `Batch` to logits of shape `[*members, labels, answers]`.

`e_mn`, `e_vqa`, `e_sa` and `e_ss` are the four models of Zeng et al., Figure 4, and
`nearest_neighbors` is their baseline. `attend` is vidsift's own model, and the default.
"""

"""The browser app of `vidsift serve`, and the Python API behind it.

`labelling`, `mistakes`, `retraining` and `reviewing` are the public API, and need no web framework.
`server`, `app`, `security`, `routes` and `request_models` are the HTTP layer. The pages are plain
JavaScript modules in `static/`.
"""

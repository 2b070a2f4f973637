"""The offline demo: synthetic videos, and the pipeline that trains and reports on them."""

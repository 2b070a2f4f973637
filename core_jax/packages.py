"""Distinguishes vidsift's built-in modules from user code."""

BUILTIN_PACKAGES = ("core_jax", "data_prep", "morp_jax", "vidsift", "vqa_jax")


def is_builtin_module(name: str) -> bool:
    """Returns whether the module with the dotted `name` belongs to vidsift."""
    return name.partition(".")[0] in BUILTIN_PACKAGES

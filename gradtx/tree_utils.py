"""`gradtx.tree` as `optax.tree_utils` spells it: `tree_get`, `tree_add`, and so on."""

from gradtx import tree

globals().update({f"tree_{n}" if n.islower() else n: getattr(tree, n) for n in tree.__all__})

"""optax's names that gradtx leaves out, each with what to write instead."""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase

_F = "use torch.nn.functional."
_INSTEAD = {
    "l2_loss": "write 0.5 * (predictions - targets).square()",
    "squared_error": "write (predictions - targets).square()",
    "huber_loss": _F + "huber_loss, with reduction='none'",
    "softmax_cross_entropy* safe_softmax_cross_entropy": _F
    + "cross_entropy, with reduction='none'",
    "sigmoid_binary_cross_entropy": _F + "binary_cross_entropy_with_logits, with reduction='none'",
    "smooth_labels": _F + "cross_entropy, with label_smoothing=",
    "*kl_divergence": _F + "kl_div",
    "ctc_loss*": _F + "ctc_loss",
    "cosine_distance cosine_similarity": _F + "cosine_similarity",
    "losses *_loss *_cross_entropy* log_cosh ntxent": "write the loss with torch.nn.functional",
    "*State ApplyEvery MaskedNode ZoomLinesearchInfo": "find a State's fields with gx.tree.get",
    "transforms": "use its names at the top level",
    "inject_stateful_hyperparams *Schedule": "use inject_hyperparams, and functions of the step",
    "ShouldSkipUpdateFunction": "use a plain function",
    "microbatch*": "use gx.accumulate",
    "projections assignment perturbations second_order experimental": "use torch.func or SciPy",
    "matrix_inverse_pth_root multi_normal nnls power_iteration": "use torch.linalg or SciPy",
    "*acprop *cocob *galore GaLore* *madgrad *simplified_ademamix dadapt_adamw dog dowg "
    "mechanize momo* sophia hutchinson* split_real*": "write its rule with gx.leafwise",
}


def missing(module: str, name: str, known: Sequence[str]) -> AttributeError:
    text = f"module {module!r} has no attribute {name!r}"
    for globs, instead in () if name.startswith("_") else _INSTEAD.items():
        if any(fnmatchcase(name, glob) for glob in globs.split()):
            return AttributeError(f"{text}, as it leaves that part of optax out; {instead}")
    near = difflib.get_close_matches(name.lower(), known, 1)
    return AttributeError(text + "".join(f"; did you mean {x!r}?" for x in near))

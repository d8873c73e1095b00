"""Pure gradient transformations for PyTorch, in the style of optax."""

from gradtx import contrib, tree, tree_utils
from gradtx.bridge.autograd import grad_and_value
from gradtx.bridge.modules import assign, params
from gradtx.bridge.optimizer import Optimizer
from gradtx.checkpoint.averages import ema_params
from gradtx.checkpoint.portable import load_state_dict, state_dict
from gradtx.core.state import State
from gradtx.optimizers.adafactor import adafactor, scale_by_factored_rms, scale_by_param_block_rms
from gradtx.optimizers.adam import adam, adamw, scale_by_adam
from gradtx.optimizers.lamb import lamb, scale_by_trust_ratio
from gradtx.optimizers.lbfgs import lbfgs, scale_by_lbfgs
from gradtx.optimizers.linesearch.backtracking import scale_by_backtracking_linesearch
from gradtx.optimizers.linesearch.search import value_and_grad_from_state
from gradtx.optimizers.linesearch.zoom import scale_by_zoom_linesearch
from gradtx.optimizers.lion import lion, scale_by_lion
from gradtx.optimizers.matrices import MuonDimensionNumbers
from gradtx.optimizers.muon import muon, scale_by_muon
from gradtx.optimizers.rmsprop import adagrad, rmsprop, scale_by_rms, scale_by_rss, scale_by_stddev
from gradtx.optimizers.sgd import noisy_sgd, sgd
from gradtx.reporting.explain import explain
from gradtx.reporting.history import History
from gradtx.reporting.metrics import metrics
from gradtx.reporting.report import Report, report
from gradtx.schedules import (
    constant_schedule,
    cosine_decay_schedule,
    exponential_decay,
    join_schedules,
    linear_schedule,
    warmup_cosine_decay_schedule,
)
from gradtx.transformation.chain import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    chain,
    named_chain,
)
from gradtx.transformation.norm import global_norm
from gradtx.transformation.tuning import set_hyperparams
from gradtx.transformation.updates import apply_updates
from gradtx.transforms.accumulate import accumulate
from gradtx.transforms.clipping import adaptive_grad_clip, clip, clip_by_global_norm
from gradtx.transforms.elementwise import elementwise
from gradtx.transforms.finite import check_finite
from gradtx.transforms.loss_scale import scale_loss, scaled, unscale
from gradtx.transforms.masking import masked, multi_transform, partition
from gradtx.transforms.momentum import ema, trace
from gradtx.transforms.noise import add_noise
from gradtx.transforms.per_example import per_example_global_norm_clip, per_example_layer_norm_clip
from gradtx.transforms.reduce import shard_reduce
from gradtx.transforms.scaling import (
    add_decayed_weights,
    identity,
    scale,
    scale_by_learning_rate,
    scale_by_schedule,
    set_to_zero,
)
from gradtx.transforms.spikes import skip_spikes
from gradtx.transforms.weights import master_weights, track_ema
from gradtx.tree import (
    bias_correction,
    update_infinity_moment,
    update_moment,
    update_moment_per_elem_norm,
)
from gradtx.tree import map_params as tree_map_params
from gradtx.wrappers.conditional import apply_if_finite, conditionally_mask, conditionally_transform
from gradtx.wrappers.freezing import freeze, selective_transform
from gradtx.wrappers.functions import stateless, stateless_with_tree_map, with_extra_args_support
from gradtx.wrappers.inject import inject_hyperparams
from gradtx.wrappers.lookahead import LookaheadParams, lookahead
from gradtx.wrappers.multi_steps import MultiSteps, skip_large_updates, skip_not_finite
from gradtx.wrappers.nested import flatten

__all__ = [
    "GradientTransformation",
    "GradientTransformationExtraArgs",
    "History",
    "LookaheadParams",
    "MultiSteps",
    "MuonDimensionNumbers",
    "Optimizer",
    "Report",
    "State",
    "accumulate",
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_noise",
    "apply_if_finite",
    "apply_updates",
    "assign",
    "bias_correction",
    "chain",
    "check_finite",
    "clip",
    "clip_by_global_norm",
    "conditionally_mask",
    "conditionally_transform",
    "constant_schedule",
    "contrib",
    "cosine_decay_schedule",
    "elementwise",
    "ema",
    "ema_params",
    "explain",
    "exponential_decay",
    "flatten",
    "freeze",
    "global_norm",
    "grad_and_value",
    "identity",
    "inject_hyperparams",
    "join_schedules",
    "lamb",
    "lbfgs",
    "linear_schedule",
    "lion",
    "load_state_dict",
    "lookahead",
    "masked",
    "master_weights",
    "metrics",
    "multi_transform",
    "muon",
    "named_chain",
    "noisy_sgd",
    "params",
    "partition",
    "per_example_global_norm_clip",
    "per_example_layer_norm_clip",
    "report",
    "rmsprop",
    "scale",
    "scale_by_adam",
    "scale_by_backtracking_linesearch",
    "scale_by_factored_rms",
    "scale_by_lbfgs",
    "scale_by_learning_rate",
    "scale_by_lion",
    "scale_by_muon",
    "scale_by_param_block_rms",
    "scale_by_rms",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_stddev",
    "scale_by_trust_ratio",
    "scale_by_zoom_linesearch",
    "scale_loss",
    "scaled",
    "selective_transform",
    "set_hyperparams",
    "set_to_zero",
    "sgd",
    "shard_reduce",
    "skip_large_updates",
    "skip_not_finite",
    "skip_spikes",
    "state_dict",
    "stateless",
    "stateless_with_tree_map",
    "trace",
    "track_ema",
    "tree",
    "tree_map_params",
    "tree_utils",
    "unscale",
    "update_infinity_moment",
    "update_moment",
    "update_moment_per_elem_norm",
    "value_and_grad_from_state",
    "warmup_cosine_decay_schedule",
    "with_extra_args_support",
]

"""Pure gradient transformations for PyTorch, in the style of optax."""

import sys
from typing import TYPE_CHECKING, NoReturn

from gradtx import contrib, schedules, tree, tree_utils
from gradtx.bridge.from_torch import from_torch
from gradtx.bridge.hidden import hidden_matrices
from gradtx.bridge.modules import assign, params
from gradtx.bridge.optimizer import Optimizer
from gradtx.bridge.trainer import attach
from gradtx.checkpoint.averages import ema_params
from gradtx.checkpoint.portable import load_state_dict, state_dict
from gradtx.core.state import State, latest
from gradtx.manual.arguments import describe_arguments
from gradtx.manual.left_out import missing
from gradtx.optimizers.adabelief import adabelief, scale_by_belief
from gradtx.optimizers.adadelta import adadelta, scale_by_adadelta
from gradtx.optimizers.adafactor import (
    adafactor,
    clip_by_block_rms,
    scale_by_factored_rms,
    scale_by_param_block_rms,
)
from gradtx.optimizers.adam import adam, adamw, scale_by_adam
from gradtx.optimizers.adamax import adamax, adamaxw, scale_by_adamax
from gradtx.optimizers.adan import adan, scale_by_adan
from gradtx.optimizers.amsgrad import amsgrad, scale_by_amsgrad
from gradtx.optimizers.dog import scale_by_distance_over_gradients
from gradtx.optimizers.lamb import lamb, scale_by_trust_ratio
from gradtx.optimizers.lars import fromage, lars
from gradtx.optimizers.lbfgs import lbfgs, scale_by_lbfgs
from gradtx.optimizers.linesearch.backtracking import scale_by_backtracking_linesearch
from gradtx.optimizers.linesearch.search import value_and_grad_from_state
from gradtx.optimizers.linesearch.zoom import scale_by_zoom_linesearch
from gradtx.optimizers.lion import lion, scale_by_lion
from gradtx.optimizers.muon import muon, scale_by_muon
from gradtx.optimizers.nadam import nadam, nadamw
from gradtx.optimizers.normuon import normuon
from gradtx.optimizers.novograd import novograd, scale_by_novograd
from gradtx.optimizers.optimistic import (
    optimistic_adam,
    optimistic_adam_v2,
    optimistic_gradient_descent,
    scale_by_optimistic_gradient,
)
from gradtx.optimizers.polyak import polyak_sgd, scale_by_polyak
from gradtx.optimizers.radam import radam, scale_by_radam
from gradtx.optimizers.rmsprop import adagrad, rmsprop, scale_by_rms, scale_by_rss, scale_by_stddev
from gradtx.optimizers.rprop import rprop, scale_by_rprop
from gradtx.optimizers.sgd import noisy_sgd, sgd
from gradtx.optimizers.sign import scale_by_sign, sign_sgd, signum
from gradtx.optimizers.sm3 import scale_by_sm3, sm3
from gradtx.optimizers.soap import soap
from gradtx.optimizers.yogi import scale_by_yogi, yogi
from gradtx.reporting.explain import explain
from gradtx.reporting.history import History
from gradtx.reporting.metrics import metrics
from gradtx.reporting.report import Report, report
from gradtx.schedules import (
    Schedule,
    constant_schedule,
    cosine_decay_schedule,
    cosine_onecycle_schedule,
    exponential_decay,
    join_schedules,
    linear_onecycle_schedule,
    linear_schedule,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
    polynomial_schedule,
    sgdr_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule,
)
from gradtx.transformation.autograd import grad_and_value, scaled
from gradtx.transformation.chain import chain, named_chain
from gradtx.transformation.norm import global_norm
from gradtx.transformation.protocol import GradientTransformation, GradientTransformationExtraArgs
from gradtx.transformation.signatures import (
    ArrayTree,
    EmptyState,
    MaskOrFn,
    OptState,
    Params,
    ScalarOrSchedule,
    TransformInitFn,
    TransformUpdateExtraArgsFn,
    TransformUpdateFn,
    Updates,
    init_empty_state,
)
from gradtx.transformation.tuning import set_hyperparams
from gradtx.transformation.updates import apply_updates
from gradtx.transforms.accumulate import accumulate
from gradtx.transforms.apply_every import apply_every
from gradtx.transforms.cautious import cautious
from gradtx.transforms.clipping import adaptive_grad_clip, clip, clip_by_global_norm
from gradtx.transforms.constraints import keep_params_nonnegative, zero_nans
from gradtx.transforms.declaring import declare
from gradtx.transforms.elementwise import elementwise
from gradtx.transforms.finite import check_finite
from gradtx.transforms.leafwise import leafwise
from gradtx.transforms.loss_scale import scale_loss, unscale
from gradtx.transforms.masking import masked, multi_transform, partition
from gradtx.transforms.matrices import MuonDimensionNumbers
from gradtx.transforms.matrix_partition import partition_matrices
from gradtx.transforms.matrixwise import matrixwise
from gradtx.transforms.momentum import ema, trace
from gradtx.transforms.monitoring import measure_with_ema, monitor, snapshot
from gradtx.transforms.noise import add_noise
from gradtx.transforms.normalizing import (
    centralize,
    normalize_by_update_norm,
    scale_by_param_block_norm,
)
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
from gradtx.transforms.storage import store_moments
from gradtx.transforms.tracking import track_norms
from gradtx.transforms.weights import master_weights, track_ema
from gradtx.tree import (
    bias_correction,
    update_infinity_moment,
    update_moment,
    update_moment_per_elem_norm,
)
from gradtx.tree import map_params as tree_map_params
from gradtx.tree.numerics import (
    safe_increment,
    safe_int32_increment,
    safe_norm,
    safe_root_mean_squares,
    scale_gradient,
)
from gradtx.tree.targets import incremental_update, periodic_update
from gradtx.wrappers.conditional import apply_if_finite, conditionally_mask, conditionally_transform
from gradtx.wrappers.freezing import freeze, selective_transform
from gradtx.wrappers.functions import stateless, stateless_with_tree_map, with_extra_args_support
from gradtx.wrappers.inject import inject_hyperparams
from gradtx.wrappers.lookahead import LookaheadParams, lookahead
from gradtx.wrappers.multi_steps import MultiSteps, skip_large_updates, skip_not_finite
from gradtx.wrappers.nested import flatten

__all__ = [
    "ArrayTree",
    "EmptyState",
    "GradientTransformation",
    "GradientTransformationExtraArgs",
    "History",
    "LookaheadParams",
    "MaskOrFn",
    "MultiSteps",
    "MuonDimensionNumbers",
    "OptState",
    "Optimizer",
    "Params",
    "Report",
    "ScalarOrSchedule",
    "Schedule",
    "State",
    "TransformInitFn",
    "TransformUpdateExtraArgsFn",
    "TransformUpdateFn",
    "Updates",
    "accumulate",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "adan",
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_noise",
    "amsgrad",
    "apply_every",
    "apply_if_finite",
    "apply_updates",
    "assign",
    "attach",
    "bias_correction",
    "cautious",
    "centralize",
    "chain",
    "check_finite",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "conditionally_mask",
    "conditionally_transform",
    "constant_schedule",
    "contrib",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "declare",
    "elementwise",
    "ema",
    "ema_params",
    "explain",
    "exponential_decay",
    "flatten",
    "freeze",
    "from_torch",
    "fromage",
    "global_norm",
    "grad_and_value",
    "hidden_matrices",
    "identity",
    "incremental_update",
    "init_empty_state",
    "inject_hyperparams",
    "join_schedules",
    "keep_params_nonnegative",
    "lamb",
    "lars",
    "latest",
    "lbfgs",
    "leafwise",
    "linear_onecycle_schedule",
    "linear_schedule",
    "lion",
    "load_state_dict",
    "lookahead",
    "masked",
    "master_weights",
    "matrixwise",
    "measure_with_ema",
    "metrics",
    "monitor",
    "multi_transform",
    "muon",
    "nadam",
    "nadamw",
    "named_chain",
    "noisy_sgd",
    "normalize_by_update_norm",
    "normuon",
    "novograd",
    "optimistic_adam",
    "optimistic_adam_v2",
    "optimistic_gradient_descent",
    "params",
    "partition",
    "partition_matrices",
    "per_example_global_norm_clip",
    "per_example_layer_norm_clip",
    "periodic_update",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polyak_sgd",
    "polynomial_schedule",
    "radam",
    "report",
    "rmsprop",
    "rprop",
    "safe_increment",
    "safe_int32_increment",
    "safe_norm",
    "safe_root_mean_squares",
    "scale",
    "scale_by_adadelta",
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_adan",
    "scale_by_amsgrad",
    "scale_by_backtracking_linesearch",
    "scale_by_belief",
    "scale_by_distance_over_gradients",
    "scale_by_factored_rms",
    "scale_by_lbfgs",
    "scale_by_learning_rate",
    "scale_by_lion",
    "scale_by_muon",
    "scale_by_novograd",
    "scale_by_optimistic_gradient",
    "scale_by_param_block_norm",
    "scale_by_param_block_rms",
    "scale_by_polyak",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_rprop",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_sign",
    "scale_by_sm3",
    "scale_by_stddev",
    "scale_by_trust_ratio",
    "scale_by_yogi",
    "scale_by_zoom_linesearch",
    "scale_gradient",
    "scale_loss",
    "scaled",
    "schedules",
    "selective_transform",
    "set_hyperparams",
    "set_to_zero",
    "sgd",
    "sgdr_schedule",
    "shard_reduce",
    "sign_sgd",
    "signum",
    "skip_large_updates",
    "skip_not_finite",
    "skip_spikes",
    "sm3",
    "snapshot",
    "soap",
    "state_dict",
    "stateless",
    "stateless_with_tree_map",
    "store_moments",
    "trace",
    "track_ema",
    "track_norms",
    "tree",
    "tree_map_params",
    "tree_utils",
    "unscale",
    "update_infinity_moment",
    "update_moment",
    "update_moment_per_elem_norm",
    "value_and_grad_from_state",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "with_extra_args_support",
    "yogi",
    "zero_nans",
]

describe_arguments([sys.modules[__name__], contrib, tree])

if not TYPE_CHECKING:  # A type checker should still refuse these names.

    def __getattr__(name: str) -> NoReturn:
        raise missing(__name__, name, __all__)

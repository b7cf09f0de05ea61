"""The public names. The package imports this file when the first of them is used."""

import dyt.functional as functional
from dyt._core import version as __version__
from dyt.edits.adoption import adopt
from dyt.hub.loading import from_pretrained
from dyt.layer import DyT
from dyt.ops.dispatch import backend
from dyt.scratch.controlling import control
from dyt.scratch.conversion import convert
from dyt.scratch.decay import exempt_from_decay, param_groups
from dyt.scratch.diagnosis import check
from dyt.scratch.monitoring import Monitor
from dyt.scratch.planning import init_alpha, plan
from dyt.scratch.plots import plot_alphas, plot_curves
from dyt.scratch.restarting import restart
from dyt.tasks.evaluation import evaluate
from dyt.trained.distilling.distillation import distill
from dyt.trained.fitting.calibration import calibrate
from dyt.trained.fitting.restoring_norms import restore_norms
from dyt.trained.folding.fold_plan import plan_fold
from dyt.trained.folding.folding import fold
from dyt.trained.pipeline.pretrained import convert_pretrained
from dyt.trained.probing import probe

__all__ = [
    "DyT",
    "Monitor",
    "__version__",
    "adopt",
    "backend",
    "calibrate",
    "check",
    "control",
    "convert",
    "convert_pretrained",
    "distill",
    "evaluate",
    "exempt_from_decay",
    "fold",
    "from_pretrained",
    "functional",
    "init_alpha",
    "param_groups",
    "plan",
    "plan_fold",
    "plot_alphas",
    "plot_curves",
    "probe",
    "restart",
    "restore_norms",
]

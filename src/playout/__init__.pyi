from .api.report import write_report as write_report
from .api.run import Run as Run, load as load
from .api.training import resume as resume, train as train
from .core.checks import check_policy as check_policy, check_task as check_task
from .core.choose import EpsilonGreedy as EpsilonGreedy, Forced as Forced, Greedy as Greedy, Sample as Sample
from .core.rollout import rollout as rollout
from .core.types import (
    Episodes as Episodes,
    Output as Output,
    Policy as Policy,
    Scores as Scores,
    Setup as Setup,
    Step as Step,
    Task as Task,
)
from .core.vectors import get_vector as get_vector, set_vector as set_vector
from .domains.custom.passfail import PassFail as PassFail
from .errors import InputError as InputError, PlayoutError as PlayoutError
from .io.version import __version__ as __version__
from .trainer.evaluation import Evaluation as Evaluation

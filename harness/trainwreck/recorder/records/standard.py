"""The observers that every run has, in the order in which they are told. A `Library` adds its own."""

from trainwreck.recorder.probes.attention import AttentionObserver
from trainwreck.recorder.probes.autocast_cache import AutocastCacheObserver
from trainwreck.recorder.probes.fused_loss import FusedLossObserver
from trainwreck.recorder.probes.gradient import GradientCheck
from trainwreck.recorder.probes.input_effect import InputEffectObserver
from trainwreck.recorder.probes.output_rows import TokenRowsObserver
from trainwreck.recorder.probes.precision import PrecisionObserver
from trainwreck.recorder.probes.samples import SamplesObserver
from trainwreck.recorder.records.base import Observer
from trainwreck.recorder.records.batch.evaluation import EvaluationObserver
from trainwreck.recorder.records.batch.training import TrainingBatchObserver
from trainwreck.recorder.records.call.order import CallsObserver
from trainwreck.recorder.records.call.resume import Resumption
from trainwreck.recorder.records.call.user_code import PlacesObserver, ReplacementsObserver
from trainwreck.recorder.records.data.classes import ClassesObserver
from trainwreck.recorder.records.data.dataset import DatasetObserver
from trainwreck.recorder.records.data.loader import EpochsObserver, LoaderObserver
from trainwreck.recorder.records.data.order import OrderObserver
from trainwreck.recorder.records.data.pairing import DensePairingObserver, PairingObserver
from trainwreck.recorder.records.graph.observer import GraphObserver
from trainwreck.recorder.records.settings import TorchSetup
from trainwreck.recorder.records.state.evaluated import EvaluatedStateObserver
from trainwreck.recorder.records.state.modules import ModeObserver
from trainwreck.recorder.records.state.training import StateObserver

_PROBES = (
    TokenRowsObserver,
    AttentionObserver,
    SamplesObserver,
    PrecisionObserver,
    AutocastCacheObserver,
    InputEffectObserver,
    FusedLossObserver,
    GradientCheck,
)
# The probes come first: a replay's additions are not the run's, and `GradientCheck` must take its hooks off.
OBSERVERS: tuple[type[Observer], ...] = (
    PlacesObserver,
    OrderObserver,
    EpochsObserver,
    DatasetObserver,
    PairingObserver,
    DensePairingObserver,
    ClassesObserver,
    LoaderObserver,
    *_PROBES,
    TrainingBatchObserver,
    EvaluationObserver,
    GraphObserver,
    CallsObserver,
    ReplacementsObserver,
    Resumption,
    TorchSetup,
    StateObserver,
    EvaluatedStateObserver,
    ModeObserver,
)

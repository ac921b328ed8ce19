# The public API. __init__.py imports each name on first use.

from .callbacks import Callback as Callback
from .callbacks import TensorBoardCallback as TensorBoardCallback
from .evaluation.summary import EvaluationSummary as EvaluationSummary
from .experiments.reproduce import ReproduceResult as ReproduceResult
from .experiments.reproduce import reproduce as reproduce
from .hpo.search import SearchResult as SearchResult
from .hpo.search import search as search
from .inference.loading import load as load
from .inference.predictor import FrameResult as FrameResult
from .inference.predictor import Predictor as Predictor
from .pipelines.benchmark import BenchResult as BenchResult
from .pipelines.benchmark import bench as bench
from .pipelines.check import CheckResult as CheckResult
from .pipelines.check import check as check
from .pipelines.compare import CompareResult as CompareResult
from .pipelines.compare import compare as compare
from .pipelines.convert import ConvertResult as ConvertResult
from .pipelines.convert import convert as convert
from .pipelines.demo import DemoResult as DemoResult
from .pipelines.demo import demo as demo
from .pipelines.detect import DetectResult as DetectResult
from .pipelines.detect import detect as detect
from .pipelines.evaluate import EvaluateResult as EvaluateResult
from .pipelines.evaluate import evaluate as evaluate
from .pipelines.export import ExportResult as ExportResult
from .pipelines.export import export as export
from .pipelines.fetch import FetchResult as FetchResult
from .pipelines.fetch import fetch as fetch
from .pipelines.label import LabelResult as LabelResult
from .pipelines.label import label as label
from .pipelines.report import ReportResult as ReportResult
from .pipelines.report import report as report
from .pipelines.train import TrainResult as TrainResult
from .pipelines.train import train as train
from .pipelines.train import tune as tune
from .structures.detections import Detections as Detections
from .tuning.summary import SearchSummary as SearchSummary
from .utils.errors import KerbsightError as KerbsightError

__version__: str
eval = evaluate

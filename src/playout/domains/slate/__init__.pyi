from .config import EvaluateConfig as EvaluateConfig
from .config import SlateConfig as SlateConfig
from .config import SlateOnlineConfig as SlateOnlineConfig
from .evaluation import evaluate as evaluate
from .reranker import load as load

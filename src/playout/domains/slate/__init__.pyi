from .config import SlateConfig as SlateConfig
from .config import SlateOnlineConfig as SlateOnlineConfig
from .reranker import load as load

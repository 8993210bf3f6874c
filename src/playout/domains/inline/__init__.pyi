from .api import corpus as corpus, tune as tune
from .config import InlineConfig as InlineConfig

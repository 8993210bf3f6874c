from .api import corpus as corpus
from .api import tune as tune
from .config import InlineConfig as InlineConfig

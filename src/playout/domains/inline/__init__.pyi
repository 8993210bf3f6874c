from .api import corpus as corpus
from .api import export as export
from .api import summary as summary
from .api import tune as tune
from .config import InlineConfig as InlineConfig

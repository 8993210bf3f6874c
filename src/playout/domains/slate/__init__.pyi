from .config import SlateConfig as SlateConfig, SlateOnlineConfig as SlateOnlineConfig
from .serving import load as load

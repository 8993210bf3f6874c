from .config import GenerateConfig as GenerateConfig
from .config import MazeConfig as MazeConfig
from .generate import generate_mazes as generate_mazes
from .task import joint_features as joint_features
from .task import load_mazes as load_mazes

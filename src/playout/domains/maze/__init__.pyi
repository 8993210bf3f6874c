from .config import GenerateConfig as GenerateConfig, MazeConfig as MazeConfig
from .generate import generate_mazes as generate_mazes
from .task import joint_features as joint_features, load_mazes as load_mazes

"""The version of the package, and of each format it stores.

A format's number goes up when older code would misread it. The reader then keeps
accepting every earlier number, and a stored example of each stays under tests/.
"""

__version__ = "0.1.0"

FORMATS = {
    "run": 1,
    "config": 1,
    "checkpoint": 2,
    "policy": 1,
    "findings": 1,
    "shards": 1,
    "table": 1,
    "completions": 1,
    "auxiliary": 1,
    "environment": 1,
    "weights": 1,
    "slate-log": 3,
    "reranker": 3,
    "corpus": 2,
    "inliner": 1,
    "decisions": 1,
    "replays": 1,
    "build-log": 1,
    "onnx": 1,
    "spaces": 1,
    "labels": 1,
}

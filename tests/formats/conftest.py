"""python -m pytest tests/formats --maker TOOL runs `test_makers.py`, in an environment that has the tool."""


def pytest_addoption(parser):
    parser.addoption("--maker", help="the module in tests/formats/makers whose tool writes checkpoints")


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "test_makers.py" and not config.getoption("maker", None)) or None

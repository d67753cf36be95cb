import pytest
from mmengine.logging import MMLogger


@pytest.fixture
def log(caplog):
    """`caplog` for MMEngine's logger, which passes nothing on to the root logger."""
    logger = MMLogger.get_current_instance()
    logger.setLevel('INFO')  # Some commands quieten it.
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)

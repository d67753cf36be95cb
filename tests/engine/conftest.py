import shutil

import pytest
from helpers.engine import Mishap, Project


@pytest.fixture(scope='session')
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp('project'))


@pytest.fixture(scope='session')
def unbroken(project, tmp_path_factory):
    """The work folder of three undisturbed epochs, and what each step saw."""
    work = tmp_path_factory.mktemp('unbroken')
    assert project.train(work) == 0
    return work, list(Mishap.seen)


@pytest.fixture
def finished(unbroken, tmp_path):
    """A copy of that folder, to spoil."""
    return shutil.copytree(unbroken[0], tmp_path / 'work')

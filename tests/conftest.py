import os
from functools import cache

import pytest
import tiny
from huggingface_hub import constants
from hypothesis import settings
from project import Project

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_token_cache(tmp_path_factory):
    os.environ["HF_HOME"] = constants.HF_HOME  # downloaded models stay where they are
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return cache(lambda architecture: tiny.save_model(architecture, tmp_path_factory.mktemp(architecture)))


@pytest.fixture
def project(tmp_path, model_folder):
    return Project(tmp_path, model_folder("llama-tied"))

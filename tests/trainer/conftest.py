import pytest


@pytest.fixture(autouse=True)
def private_data_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DFLASH_TRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))

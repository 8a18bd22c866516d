import pytest

from modeld.core.errors import ModeldError
from modeld.engines.cache import Artifact
from modeld.models.reader import read_contract


@pytest.fixture
def opened(standin, tmp_path):
    """Opens an artifact, and returns how many builds there had been when it was built."""
    builds = []

    def build(folder):
        builds.append(folder)
        (folder / "code").write_text(str(len(builds)))

    def open_artifact(stateful=True, target="X", tuning="", build=build):
        artifact = Artifact(tmp_path, read_contract(standin(stateful=stateful)), target, tuning)
        return artifact.open(build, lambda folder: int((folder / "code").read_text()))

    return open_artifact


def test_only_a_new_model_target_or_tuning_builds(opened):
    assert [opened(), opened(), opened(stateful=False), opened(target="Y"), opened(tuning="t"), opened()] == [
        1,
        1,
        2,
        3,
        4,
        1,
    ]


@pytest.mark.parametrize("name", ["code", "receipt.json"])
def test_a_damaged_artifact_is_rebuilt_not_loaded(opened, tmp_path, name):
    opened()
    next(tmp_path.glob(f"cache/*/{name}")).write_text("7")
    assert opened() == 2


def test_a_failed_build_leaves_nothing(opened, tmp_path):
    def fail(folder):
        (folder / "code").touch()
        raise OSError(28, "No space left on device")

    with pytest.raises(ModeldError, match=r"No space left.*MODELD_HOME"):
        opened(build=fail)
    assert [path for path in (tmp_path / "cache").iterdir() if path.is_dir()] == []

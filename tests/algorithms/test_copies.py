import shutil

from uarl.datasets.experiment.options import list_algorithms
from uarl.scripts.sync_copies import get_differing_names, propagate_definitions

PATHS = sorted(list_algorithms().values(), reverse=True)


def test_shared_definitions_are_identical():
    assert get_differing_names(PATHS) == [], "run scripts/sync_copies.py --source <the edited file>"


def test_one_command_propagates_an_edit_to_every_copy(tmp_path):
    paths = [shutil.copyfile(path, tmp_path / path.name) for path in PATHS]
    paths[0].write_text(
        paths[0].read_text().replace("lerp_(source_weight, tau)", "copy_(source_weight)")
    )
    assert get_differing_names(paths) == ["soft_update"]
    propagate_definitions(paths[0], paths)
    for path, original in zip(paths, PATHS):
        assert (
            path.read_text().replace("copy_(source_weight)", "lerp_(source_weight, tau)")
            == original.read_text()
        )
    assert get_differing_names(paths) == []

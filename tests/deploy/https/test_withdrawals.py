import json
import shutil

from unalike.core.ledger import locate_ledger
from unalike.deploy.https.withdrawals import find_latest, note_latest


def test_a_copy_of_the_runs_leads_to_its_own_update_and_never_to_the_original(tmp_path):
    (first := tmp_path / "live/winter").mkdir(parents=True)
    manifest = {"kind": "coordinator", "coordinator": {"offer": {"run": "1"}}}
    (first / "run.json").write_text(json.dumps(manifest))
    assert find_latest(first) == first
    note_latest(locate_ledger(first), tmp_path / "live/spring")
    shutil.copytree(tmp_path / "live", tmp_path / "copy")
    for name in ("live", "copy"):
        assert find_latest(tmp_path / name / "winter") == tmp_path / name / "spring"

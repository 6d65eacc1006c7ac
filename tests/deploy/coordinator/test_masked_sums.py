from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from unalike.aggregation.secure.site_key import SiteKey
from unalike.aggregation.secure.sums import TooFew
from unalike.core.channels import Channel
from unalike.core.method import Member
from unalike.deploy.coordinator.backend import MaskedSums
from unalike.deploy.https.payloads import Body
from unalike.deploy.protocol.tasks import Done
from unalike.engine.transport import ClientResult


def test_where_all_decline_there_is_no_sum_whatever_bytes_they_send(tmp_path):
    sites, channels = ["a", "b", "c"], {"update": Channel({"w": torch.zeros(2)})}
    enrolment, question = Mock(), Mock(summed_channels=lambda _: dict.fromkeys(sites, channels))
    enrolment.fetch_keys.return_value = {site: SiteKey(tmp_path / site).public for site in sites}
    declined = SimpleNamespace(head={"fault": "no"}, body=Body.of([b"no tensors"], tmp_path))
    enrolment.dispatcher.wait.return_value = dict.fromkeys(sites, declined)
    sums = MaskedSums(enrolment, "method", 3)
    sums.said = dict.fromkeys(sites, Done())
    results = [ClientResult(Member(i, site, 1, None), 1, 0, 0) for i, site in enumerate(sites)]
    with pytest.raises(TooFew):
        sums.add(question, results, lambda *_: None)
    assert {result.lost for result in results} == {"it declined the secure sum: no"}

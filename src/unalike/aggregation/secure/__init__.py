"""Secure aggregation: the coordinator learns the sum of the replies, and no single one.

A reply becomes a `vector` of `fixed_point` numbers, in places that the `specs` of the sum fix. Each
client adds a mask for each of its neighbours in a `graph`, and the masks cancel in the sum.

There are two protocols, and the coordinator's half of both is in `server`:

- Where all who are asked answer, one round trip is enough. A site's half is `site_key`.
- Otherwise it is double masking with dropout recovery (Bonawitz et al., 2017), in four `stages`.
  A client's half is `masker`. Large cohorts mask on sparse graphs (Bell et al., 2020).

Only `server`, `stages` and `masker` need PyTorch.
"""

"""Secure aggregation: the coordinator learns the sum of the replies, and no single one.

A reply becomes a `vector` of fixed-point numbers. Each client adds a mask for each of its
neighbours in a `graph`, and the masks cancel in the sum. There are two protocols:

- Where all who are asked answer, one round trip is enough. A site's half is in `site_key`, which
  needs no PyTorch, and the coordinator's is in `sums`.
- Otherwise it is `double_masking` with dropout recovery (Bonawitz et al., 2017), in four stages.
  Large cohorts mask on sparse graphs (Bell et al., 2020).
"""

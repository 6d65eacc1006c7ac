"""Who holds each row, which person it is about, and whether it trains, validates or tests."""

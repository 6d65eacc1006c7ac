"""The public way to check a site's or a coordinator's log."""

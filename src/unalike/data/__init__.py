"""From files, frames, arrays and named sets to every client's encoded rows."""

"""The pass behind `fuse`. docs/fuse.md describes its parts."""

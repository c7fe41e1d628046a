"""Model zips: SB3's format, with a manifest and a copy of the settings that needs no pickle. See docs/saving.md."""

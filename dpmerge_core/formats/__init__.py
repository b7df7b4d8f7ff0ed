"""Everything that dpmerge stores, by version. docs/development.md has the rules for a change."""

"""All that is fixed at `init`: paths, selectors, ties, placements and chunks."""

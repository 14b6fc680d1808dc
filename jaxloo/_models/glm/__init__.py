"""Models with a family: a dense smoother's basis and penalties, under another likelihood."""

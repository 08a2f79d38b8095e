"""Why a run is slow: the overview, the summary, and the findings' rules by subject."""

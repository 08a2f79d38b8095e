"""Op metrics, as frames and as XProf's OpMetricsDb."""

"""What an HLO proto or text says, before any cost or meaning."""

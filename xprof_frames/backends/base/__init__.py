"""What all backends share: the form in which they report ops and hardware."""

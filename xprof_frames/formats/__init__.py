"""Reading XSpace, Riegeli, JSON traces and HLO protos; writing XSpace and Perfetto."""

"""Scripts that make the samples and the generated docs. Not part of the package."""

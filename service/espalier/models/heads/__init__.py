"""Output heads: the softmax's denominator over a whole vocabulary, exactly or within a proved interval."""

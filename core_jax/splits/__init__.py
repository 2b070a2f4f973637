"""Operations on a whole `Split`: subsets, chunks, question clips and leak detection."""

"""COMPACT-VA (arXiv 2606.07464): planning-aligned long-context memory."""

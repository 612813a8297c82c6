"""Files to documents, documents to tokens, tokens to rows, and the plan of which rows each step gets."""

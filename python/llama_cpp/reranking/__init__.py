"""What makes a network a reranker: how it reads a query with a document, and how that becomes a score."""

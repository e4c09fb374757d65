"""What the data stages did: a page about all documents, and the trace of one."""

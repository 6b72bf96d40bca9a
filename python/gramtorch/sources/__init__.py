"""Sources of gradients, live or stored, each behind one `stream(docs)`."""

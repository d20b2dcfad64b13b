"""One module for each agent framework. Each needs its extra, and uses only the public API."""

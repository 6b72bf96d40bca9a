"""The Triton back end. Importing its modules imports Triton."""

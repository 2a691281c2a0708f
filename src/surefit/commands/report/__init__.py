"""`surefit report` writes one self-contained HTML page about one or more runs, from their files alone."""

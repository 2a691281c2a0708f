"""`surefit report`: one self-contained page about one or more runs, from their files alone."""

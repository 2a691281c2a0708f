"""An input processor turns examples into one model call. There is one for each kind of model input."""
